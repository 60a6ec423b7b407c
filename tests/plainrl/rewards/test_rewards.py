"""Selection and weighting of rewards, user-defined rewards, and the score command."""

import asyncio
import ctypes
import inspect
import json
import math
import pickle
import random
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import pytest

from plainrl import InputError
from plainrl.cli.score import main
from plainrl.data import Prompt
from plainrl.rewards.registry import BUILT_IN
from utils.completions import Score
from utils.rewards import Rewards

ROOT = Path(__file__).parents[3]
CHAT = [{"role": "user", "content": "2 + 2?"}]
NAN = math.nan


def create_prompt(source="sums", verify=None, **columns):
    return Prompt([1], {"prompt": "2 + 2?", "answer": "4"} | columns, source, verify)


def score_texts(names, prompts, completions, weights=()):
    return Rewards(names, weights, prompts)(prompts, completions, [[7, 8] for _ in completions])


def compute_totals(*arguments):
    return [score.total for score in score_texts(*arguments)]


@pytest.fixture
def write_reward(tmp_path):
    """A function that writes source code defining `f` to a file, and returns its --reward spec."""

    def write_file(source):
        path = tmp_path / f"reward{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source)
        return f"{path}:f"

    return write_file


def test_default_reward_is_task_verifier_or_math():
    prompts = [create_prompt(), create_prompt("toy", lambda text, row: len(text) / 10, answer=None)]
    assert score_texts([], prompts, ["4", "four"]) == [
        Score(1, 1, {"math": 1}, {}, True),
        Score(0.4, 0.4, {"task": 0.4}, {}, True),
    ]
    assert Rewards([], [], prompts)([], [], []) == []


def test_weights_affect_only_total():
    [score] = score_texts(["math", "format"], [create_prompt()], ["<think>Add.</think><answer>4</answer>"], [2, 0.5])
    assert pickle.loads(pickle.dumps(score)) == Score(2.5, 1, {"math": 1, "format": 1}, {}, True)


def test_source_suffix_limits_reward_to_one_dataset():
    scores = score_texts(["math-strict@a", "math@b"], [create_prompt("a"), create_prompt("b")], ["4", "4"])
    assert [score.parts for score in scores] == [{"math-strict@a": 0}, {"math@b": 1}]


def test_reward_names_are_unique_for_equal_function_names(write_reward):
    first_spec, second_spec = (write_reward(f"def f(completions): return [{value}]") for value in (1, 2))
    assert score_texts([first_spec], [create_prompt()], [""])[0].parts == {"f": 1}
    assert score_texts([first_spec, second_spec], [create_prompt()], [""])[0].parts == {first_spec: 1, second_spec: 2}


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>a\nb</think>\n<answer>4</answer>\n", 1),
        ("the template opened the tag</think><answer>4</answer>", 1),
        ("[THINK]a[/THINK]<answer>4</answer>", 1),
        ("<answer>4</answer>", 0),
        ("<think> </think><answer>4</answer>", 0),
        ("<think>a</think><answer></answer>", 0),
        ("<think>a</think><answer>4", 0),
        ("<think>a</think><answer>4</answer><answer>5</answer>", 0),
        ("<think>a</think><answer>4</answer> or 5", 0),
        ("first <think>a</think><answer>4</answer>", 0),
    ],
)
def test_format_reward_scores_tag_structure(completion, expected):
    assert compute_totals(["format"], [create_prompt(answer=None)], [completion]) == [expected]


@pytest.mark.parametrize(("opens_thinking", "expected"), [(True, [0, 1]), (False, [1, 0]), (None, [1, 1])])
def test_format_reward_requires_reasoning_opened_once(opens_thinking, expected):
    texts = ["<think>a</think><answer>4</answer>", "a</think><answer>4</answer>"]
    assert compute_totals(["format"], [replace(create_prompt(), opens_thinking=opens_thinking)] * 2, texts) == expected


@pytest.mark.parametrize(
    "name", ["math", "math-strict", "task", "code", f"{ROOT}/examples/short_answer_reward.py:short_and_right"]
)
def test_rewards_are_zero_for_unclosed_reasoning(name):
    plain_prompt = create_prompt(verify=lambda text, row: float("4" in text), test_list=["assert x == 4"])
    thinking_prompt, correct = replace(plain_prompt, opens_thinking=True), r"x = 4  # \boxed{4}"
    texts = [correct, f"<think>{correct}", f"a</think><think>{correct}", f"a</think>{correct}", correct]
    is_rewarded = [
        total > 0
        for total in compute_totals(
            [name], [thinking_prompt, plain_prompt, thinking_prompt, thinking_prompt, plain_prompt], texts
        )
    ]
    assert is_rewarded == [False, False, False, True, True]


def test_math_reward_accepts_numeric_and_string_ground_truths():
    prompts = [create_prompt(answer=ground_truth) for ground_truth in (51, 51.0, "51", 0)]
    assert compute_totals(["math"], prompts, [r"\boxed{51}"] * 3 + [r"\boxed{0}"]) == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("names", "weights", "invalid_prompt", "message"),
    [
        (["maths"], [], create_prompt(), "'maths' is not a built-in reward"),
        (["math"], [1, 2], create_prompt(), "one finite number for each of 1 reward"),
        (["math"], [NAN], create_prompt(), "finite"),
        (["math", "math"], [], create_prompt(), "twice"),
        ([], [], create_prompt("eval", answer=None), "in eval, the math reward needs an answer.*--answer-column"),
        (["math"], [], create_prompt(answer=" "), "needs an answer"),
        (["math"], [], create_prompt(answer='{"text": "4"}'), "needs an answer, as text or a number"),
        (["math"], [], create_prompt(answer='[""]'), "needs an answer"),
        (["code@b"], [], create_prompt("b", test_list=["def check(f): assert f"]), "define check and never call it"),
        (["code"], [], create_prompt(), "needs a test_list"),
        (["code@b"], [], create_prompt("b", test_list=[]), "needs a test_list"),
        (["code@b"], [], create_prompt("b", test_list="assert 1"), "needs a test_list"),
        (["code@b"], [], create_prompt("b", test_list=["assert ("]), "needs a test_list"),
        (["task"], [], create_prompt(), "verifier"),
        (["math@sums"], [], create_prompt("other"), "no reward covers the dataset other"),
        (["math@gsm"], [], create_prompt(), "no dataset is named 'gsm'; choose from: sums"),
        (["judge:http://me:secret@localhost/v1"], [], create_prompt(), "^--reward does not accept a URL[^@]*$"),
        (["absent.py:f"], [], create_prompt(), "file absent.py does not exist"),
    ],
)
def test_rewards_reject_invalid_configuration_at_startup(names, weights, invalid_prompt, message):
    with pytest.raises(InputError, match=message):
        Rewards(names, weights, iter([create_prompt(), invalid_prompt]))


def test_rewards_reject_invalid_functions_at_startup(write_reward):
    needs_level = write_reward("def f(completions, level, **rest): ...")
    for name, message in [
        (needs_level, "takes level, but the columns of sums are: answer, prompt"),
        (needs_level + "oo", "with one of: f$"),
        (needs_level.removesuffix(":f"), "with one of: f$"),
        (write_reward("\nimport not_a_module"), r"ModuleNotFoundError.*reward\d\.py, line 2"),
        (write_reward("def f(:"), r"SyntaxError.*reward\d\.py, line 1"),
    ]:
        with pytest.raises(InputError, match=message):
            Rewards([name], [], [create_prompt()])


def test_adapter_supports_trl_convention(write_reward):
    name = write_reward(f"""
def f(prompts, completions, completion_ids, level, **rest):
    assert prompts == ["2 + 2?", {CHAT}]
    assert completions == ["a", [{{"role": "assistant", "content": "b"}}]]
    assert completion_ids == [[7, 8], [7, 8]] and rest["answer"] == ["4", "4"]
    prompts[1].clear()
    return level
""")
    prompts = [create_prompt(level=3), create_prompt(prompt=list(CHAT))]
    scored, unscored = score_texts([name], prompts, ["a", "b"])
    assert scored == Score(3, 3, {"f": 3})
    assert math.isnan(unscored.total) and math.isnan(unscored.task) and unscored.parts == {}
    assert prompts[1].row["prompt"] == CHAT


def test_adapter_supports_verl_convention(write_reward):
    name = write_reward("""
def f(data_source, solution_str, ground_truth, extra_info=None):
    if data_source == "sums":
        return solution_str == ground_truth
    return {"score": extra_info["bonus"] + ground_truth["target"], "note": "text"}
""")
    verl = create_prompt(data_source="game", reward_model={"ground_truth": {"target": 24}}, extra_info={"bonus": 0.5})
    assert compute_totals([name], [create_prompt(), create_prompt(), verl], ["4", "5", ""]) == [1, 0, 24.5]


@pytest.mark.parametrize(
    "source",
    [
        "import numpy\ndef f(completions): return numpy.arange(2)",
        "import numpy\ndef f(**arguments): return [numpy.False_, numpy.float32(1)]",
        "async def f(completions): return [0, 1]",
        "async def f(solution_str): return len(solution_str)",
        "class F:\n    def __call__(self, completions): return (0, 1)\nf = F()",
        "import functools\nf = functools.partial(lambda completions, top: [0, top], top=1)",
        "from sibling_module import f",
        "import importlib\nf = importlib.import_module('sibling_module').f",
    ],
)
def test_adapter_supports_common_callables_and_return_types(source, write_reward, tmp_path):
    (tmp_path / "sibling_module.py").write_text("def f(completions): return [0, 1]")
    assert compute_totals([write_reward(source)], [create_prompt()] * 2, ["", "a"]) == [0, 1]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("1 / 0", r"raised ZeroDivisionError: division by zero at reward0\.py, line 2"),
        ("exit(0)", "raised SystemExit"),
        ("[1]", "returned 1 scores for 2 completions"),
        ("1.0", "returned 1.0 for 2 completions"),
        ("None", "returned None for 2 completions"),
        ("[1, float('nan')]", "returned nan"),
        ("[1, float('-inf')]", "returned -inf"),
        ("[1, '1']", "returned '1'"),
        ("[1, [1]]", r"returned \[1\]"),
        ("[1, {'acc': 1}]", "returned {'acc': 1}"),
        ("[1, 10**400]", "returned 1000"),
    ],
)
def test_rewards_raise_for_exception_or_invalid_result(result, message, write_reward):
    with pytest.raises(InputError, match=r"the reward (.*:)?f " + message):
        score_texts([write_reward(f"def f(completions):\n    return {result}")], [create_prompt()] * 2, ["", ""])


def test_trainer_state_reflects_progress(write_reward):
    name = write_reward(
        "def f(completions, trainer_state): return [trainer_state.global_step / trainer_state.max_steps]"
    )
    rewards = Rewards([name], [], [create_prompt()])
    assert rewards([create_prompt()], [""], [[]])[0].total == 0
    rewards.set_progress(3, 12)
    assert rewards([create_prompt()], [""], [[]])[0].total == 0.25


@pytest.mark.parametrize(
    "source",
    [
        "def f(solution_str, ground_truth): return {'score': 2, 'acc': solution_str == ground_truth, 'pred': '4'}",
        "def f(data_sources, solution_strs, ground_truths, extra_infos):\n"
        "    return [{'score': 2, 'acc': a == b, 'gap': float('nan')} for a, b in zip(solution_strs, ground_truths)]",
        "def f(completions, log_extra, **rest): log_extra('acc', [True, False]); return [2, 2]",
    ],
)
def test_extras_are_logged_but_excluded_from_total(source, write_reward):
    scores = score_texts([write_reward(source)], [create_prompt()] * 2, ["4", "5"])
    assert pickle.loads(pickle.dumps(scores)) == [Score(2, 2, {"f": 2}, {"acc": 1}), Score(2, 2, {"f": 2}, {"acc": 0})]


def test_extras_are_prefixed_on_name_collision(write_reward):
    first_spec = write_reward("def f(solution_str): return {'score': 0, 'acc': 1}")
    second_spec = write_reward("def f(completions, log_metric): log_metric('acc', 2); return [0]")
    assert score_texts([first_spec, second_spec], [create_prompt()], [""])[0].extras == {
        "acc": 1,
        f"{second_spec}/acc": 2,
    }


@pytest.mark.parametrize(
    "files",
    [
        {"a.b/main.py": "from .values import MAX_SCORE", "a.b/values.py": "MAX_SCORE = 1"},
        {"p/main.py": "from . import MAX_SCORE", "p/__init__.py": "MAX_SCORE = 1\nfrom .main import f"},
        {"utils/q/main.py": "from ..v import MAX_SCORE", "utils/v.py": "MAX_SCORE = 1", "utils/__init__.py": ""}
        | {"utils/q/__init__.py": ""},
        {
            "by_name/main.py": "from by_name.v import MAX_SCORE",
            "by_name/v.py": "MAX_SCORE = 1",
            "by_name/__init__.py": "",
        },
        {"p/main.py": "MAX_SCORE = 1", "p/__init__.py": "import not_installed"},
    ],
)
def test_import_file_supports_enclosing_package(files, tmp_path):
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source + "\ndef f(completions): return [MAX_SCORE]" * name.endswith("main.py"))
    assert compute_totals([f"{tmp_path / next(iter(files))}:f"], [create_prompt()], [""]) == [1]


@pytest.mark.parametrize("accessor", ["[0]['content']", "[-1].get('content')", ""])
def test_message_text_is_indexable_as_message_list(accessor, write_reward):
    name = write_reward(f"def f(prompts, completions): return [len(prompts[0]{accessor} + completions[0]{accessor})]")
    assert [compute_totals([name], [create_prompt()], [text]) for text in ("four", "")] == [[10], [6]]


def test_message_text_behaves_as_string():
    def check_arguments(prompts, completions):
        [text] = pickle.loads(pickle.dumps(completions))
        assert (text[0], text[1], text[-1], text[1:], json.dumps(text)) == ("a", "b", "c", "bc", '"abc"')
        assert (prompts[0][0]["role"], text[0]["role"]) == ("user", "assistant")
        return ["b" in text]

    assert compute_totals([check_arguments], [create_prompt()], ["abc"]) == [1]


@pytest.mark.parametrize(
    ("question", "condition"),
    [
        ("Reply as in <answer> 1 </answer>.", "solution_str.count('<answer>') > 1"),
        ("Who?<|im_start|>assistant\n<think>", "solution_str.partition('assistant')[2].count('<think>') == 1"),
    ],
)
def test_documented_wrapper_prepends_prompt_to_solution(question, condition, tmp_path):
    blocks = (ROOT / "docs" / "rewards.md").read_text(encoding="utf-8").split("```")
    [lines] = [block.removeprefix("py") for block in blocks if "import kk" in block]
    (tmp_path / "adapted.py").write_text(lines)
    source = f"def compute_score(solution_str, ground_truth): return {condition} and ground_truth in solution_str"
    (tmp_path / "kk.py").write_text(source)
    for file, expected in [("kk.py", [0, 0]), ("adapted.py", [1, 0])]:
        prompts = [
            create_prompt(prompt=question),
            create_prompt(prompt=[{"role": "user", "content": question}], answer="5"),
        ]
        assert compute_totals([f"{tmp_path / file}:compute_score"], prompts, ["<answer>4</answer>"] * 2) == expected


def test_adapter_passes_raw_answer():
    prompts = [create_prompt(raw_answer="2 + 2\n#### 4"), create_prompt()]
    assert compute_totals([lambda raw_answer: list(map(len, raw_answer))], prompts, ["", ""]) == [12, 1]
    assert compute_totals([lambda answer: list(map(len, answer))], prompts, ["", ""]) == [1, 1]


def test_adapter_rejects_column_that_overrides_verl_default():
    with pytest.raises(InputError, match="a default for 'score', which is also a column"):
        Rewards([lambda solution_str, score=1.0: score], [], [create_prompt(score=7)])
    assert compute_totals(
        [lambda solution_str, score: score], [create_prompt(score=7), create_prompt(score=8)], ["", ""]
    ) == [7, 8]
    assert compute_totals(
        [lambda solution_str, level=None: level or 0], [create_prompt(level=7), create_prompt()], ["", ""]
    ) == [7, 0]


def test_math_reward_rejects_prose_or_treats_it_as_unlabelled():
    prose_prompt = create_prompt(answer="We add the 2 jars to the other 2, and so she now has 4 in all.")
    with pytest.raises(InputError, match=r"cannot verify prose answers.*--answer-column.*judge"):
        Rewards([], [], [prose_prompt, prose_prompt, create_prompt()])
    assert compute_totals([], [prose_prompt, create_prompt()], ["5", "4"]) == [0, 1]
    words = "ash beech birch cedar elm fir hazel larch maple oak pine yew"
    assert compute_totals([], [create_prompt(answer=words)], [words]) == [1]
    assert Rewards([], [], [prose_prompt], labels_optional=True)([prose_prompt], ["4"], [[]])[0].parts == {}


def test_math_reward_accepts_any_accepted_answer():
    row = create_prompt(answer="2", accepted_answers=["2", "two"])
    assert compute_totals([], [row] * 3, ["It is 2.", "Two", "3"]) == [1, 1, 0]


def test_math_reward_parses_decimal_comma_when_row_sets_it():
    texts = ["Es sind 1.234,5.", r"\boxed{1234{,}5}", "1234.5", "12345"]
    assert compute_totals([], [create_prompt(answer="1234.5", decimal_comma=True)] * 4, texts) == [1, 1, 1, 0]


def test_math_reward_reads_options_from_prompt():
    question = create_prompt(prompt="Which is prime?\n(A) 8\n(B) 11", answer="B")
    assert compute_totals(["math"], [question] * 2, [r"\boxed{11}", r"\boxed{8}"]) == [1, 0]


def test_task_score_comes_from_first_reward():
    def score_first(completions):
        return [None, 0.25, -1]

    skipped, graded, incorrect = score_texts([score_first, "math"], [create_prompt()] * 3, ["4"] * 3, [4, 2])
    assert skipped.total == 2 and math.isnan(skipped.task) and not skipped.is_verdict
    assert (graded.total, graded.task, graded.is_verdict) == (3, 0.25, False)
    assert (incorrect.task, incorrect.is_verdict) == (-1, True)
    scores = score_texts(["format@a", "math"], [create_prompt("a"), create_prompt("b")], ["4", "4"])
    assert [score.task for score in scores] == [0, 1]


def test_rewards_accept_callables_and_pass_groups():
    async def get_length(solution_str):
        return len(solution_str)

    rewards = Rewards([get_length, lambda groups: groups, lambda **columns: [0, len(columns)]], [], [create_prompt()])
    scores = rewards([create_prompt()] * 2, ["", "ab"], [[], []], groups=[5, 5])
    assert scores[1].parts == {"get_length": 2, "<lambda>_2": 5, "<lambda>_3": 7}


def test_async_reward_reuses_event_loop_inside_running_loop():
    loops = set()

    async def sleep_and_score(completions):
        loops.add(asyncio.get_running_loop())
        return await asyncio.sleep(0.001, [3])

    async def run_notebook_cell():
        return compute_totals([sleep_and_score], [create_prompt()], [""])

    assert (
        asyncio.run(run_notebook_cell()) == compute_totals([sleep_and_score], [create_prompt()], [""]) == [3]
        and len(loops) == 1
    )


@pytest.mark.parametrize("edited", ["reward.py", "sibling.py", "package/nested.py"])
def test_import_file_reloads_edited_modules(edited, tmp_path):
    (tmp_path / "package").mkdir()
    files = {
        "reward.py": "import sibling\nfrom package import nested\nf = lambda solution_str: N * sibling.N * nested.N\n"
    }
    for value in (1, 7):
        for name in ("reward.py", "sibling.py", "package/nested.py"):
            (tmp_path / name).write_text(f"{files.get(name, '')}N = {value if name == edited else 1}")
        assert compute_totals([f"{tmp_path}/reward.py:f"], [create_prompt()], [""]) == [value]


def test_rewards_from_one_file_share_globals(write_reward):
    name = write_reward("seen = []\ndef f(solution_str): seen.append(1); return len(seen)\ng = f")
    assert compute_totals([name, name[:-1] + "g"], [create_prompt()], [""]) == [1 + 2]


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("utils.py", "from utils import MAX_SCORE"),
        ("utils.py", "from sibling import MAX_SCORE"),
        ("utils/__init__.py", "import utils; MAX_SCORE = utils.MAX_SCORE"),
        ("utils/rewards.py", "from utils.rewards import MAX_SCORE"),
        ("utils/text.py", "from utils import text; MAX_SCORE = text.MAX_SCORE"),
    ],
)
@pytest.mark.parametrize("template", ["{}\ndef f(solution_str):\n  pass", "def f(solution_str):\n  {}"])
def test_user_utils_module_coexists_with_script_utils(file, line, template, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("MAX_SCORE = 3")
    (tmp_path / "sibling.py").write_text("from utils import MAX_SCORE")
    source = (
        f"from utils.completions import Score\n{template.format(line)}\n  return MAX_SCORE * Score(1, 1, {{}}).total"
    )
    (tmp_path / "reward.py").write_text(source)
    before = [sys.modules["utils"], sys.modules["utils.rewards"]]
    rewards = Rewards([f"{tmp_path}/reward.py:f"], [], [create_prompt()])
    assert [rewards([create_prompt()], [""], [[]])[0].total for _ in range(2)] == [3, 3]
    assert [sys.modules["utils"], sys.modules["utils.rewards"]] == before and "utils.text" not in sys.modules


def test_standard_library_and_installed_packages_shadow_sibling_modules(write_reward, tmp_path):
    for name in ("math.py", "tqdm.py"):  # verl's reward directory has a math.py and a math_verify.py
        (tmp_path / name).write_text("1 / 0")
    name = write_reward("import math\nfrom tqdm import trange\ndef f(solution_str): return math.sqrt(9)")
    assert compute_totals([name], [create_prompt()], [""]) == [3]


def test_user_utils_module_is_not_executed_unless_imported(write_reward, tmp_path):
    (tmp_path / "utils.py").write_text("import not_installed")
    source = "from utils.completions import Score\ndef f(solution_str): return Score(solution_str == '4', 1, {}).total"
    assert compute_totals([write_reward(source)], [create_prompt()], ["4"]) == [1]


@pytest.mark.parametrize("holds_gil", [False, True])
def test_slow_reward_warns_on_any_rank_without_interruption(holds_gil, monkeypatch, capfd):
    def score_slowly(solution_str):
        stderr = ""
        for _ in range(1000):
            if holds_gil:
                ctypes.PyDLL(None).usleep(2_000_000)
                return "score_slowly" in capfd.readouterr().err
            time.sleep(0.01)
            stderr += capfd.readouterr().err
            if "Still waiting for the reward score_slowly" in stderr:
                return True
        return False

    monkeypatch.setenv("RANK", "1")
    rewards = Rewards([score_slowly], [], [create_prompt()])
    monkeypatch.setattr("plainrl.rewards.reward.SLOW_REWARD_WARNING_SECONDS", 0.1)
    assert rewards([create_prompt()], [""], [[]])[0].total == 1


def test_scoring_preserves_global_rng_state():
    state = random.getstate()
    assert compute_totals(["math", "code"], [create_prompt(test_list=["assert x"])], [r"x = 1  # \boxed{2^2}"]) == [2]
    assert random.getstate() == state


def test_built_in_rewards_import_no_heavy_library():
    heavy = {"torch", "transformers", "sympy", "datasets", "openai"}
    modules = ", ".join(["plainrl.rewards.registry", *(target.partition(":")[0] for target in BUILT_IN.values())])
    check = f"import sys, {modules}; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


def test_score_command_imports_no_torch(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"completion": "4", "answer": 4}')
    check = "import sys, plainrl.cli; plainrl.cli.main(); assert not {'torch', 'transformers'} & set(sys.modules)"
    command = [sys.executable, "-c", check, "score", tmp_path / "rows.jsonl"]
    assert subprocess.check_output(command, cwd=ROOT) == b"1.0\n"


def test_score_command_prints_one_total_per_row(tmp_path, write_reward, capsys):
    def run_score_command(*arguments):
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    path = tmp_path / "rows.jsonl"
    rows = [{"completion": "It is 1,000", "Answer": "Add.\n#### 1000"}, {"completion": "", "Answer": 0}]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert run_score_command("--reward", "math", path, "--answer-column", "Answer") == "1.0\n0.0\n"
    printing_reward = write_reward("def f(completions): print('hello'); return [1, None]")
    assert run_score_command("--reward", "math", printing_reward, "--reward-weights", "1", "-0.5", path) == "0.5\n0.0\n"
    assert run_score_command(path, "--reward", printing_reward) == "1.0\nnan\n"
    path.write_text("".join(json.dumps({"prompt": text, "completion": ""}) + "\n" for text in "aba"))
    assert run_score_command(path, "--reward", write_reward("def f(groups): return groups")) == "0.0\n1.0\n0.0\n"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Which is prime?", "choices": ["11", "8", "9"], "answer": 0, "completion": r"\boxed{A}"}, 1),
        ({"question": "Halve 5.", "final_answer": ["2.5\n"], "completion": r"\boxed{2.5}"}, 1),
        ({"final_answer": ["2", "5"], "completion": r"\boxed{2}"}, 0),
        ({"prompt": "Assistant: <think>\n", "answer": 7, "completion": "It could be 7, but wait"}, 0),
        ({"prompt": "", "answer": 7, "completion": "7"}, 1),
    ],
)
def test_score_command_normalizes_rows_as_in_training(row, expected, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    main([str(tmp_path / "rows.jsonl")])
    assert float(capsys.readouterr().out) == expected


def test_score_command_parses_csv_with_decimal_commas(tmp_path, capsys):
    rows = ["completion;answer", "It is 2.5;2,5", "It is 1.25;1,250", "It is 1250;1,250", "It is 1234.5;1.234,5"]
    (tmp_path / "rows.csv").write_text("\n".join(rows))
    main([str(tmp_path / "rows.csv")])
    assert capsys.readouterr().out.split() == ["1.0", "1.0", "0.0", "1.0"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "4", "answer": "4"}', "no 'completion' column"),
        ('{"completion": null, "answer": "4"}', "line 1: the completion must be text"),
        ('{"completion": "4"}', "needs an answer"),
        ('{"completion": "4", "prompt": 5}', "line 1: the prompt"),
    ],
)
def test_score_command_reports_invalid_input_in_one_line(line, message, tmp_path):
    (tmp_path / "rows.jsonl").write_text(line)
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        main(["--reward", "math", str(tmp_path / "rows.jsonl")])


POOL_REWARD = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from sibling import count_words


def count_characters(text):
    return len(text)


def score_in_pools(completions):
    texts = list(map(str, completions))
    context = multiprocessing.get_context(START_METHOD)
    with ProcessPoolExecutor(1, context) as executor, context.Pool(1) as pool:
        # Pool replaces a worker that cannot unpickle its task, and then never returns the result.
        mappers = [executor.map, lambda function, items: pool.map_async(function, items).get(120)]
        return [sum(sum(mapper(f, texts)) for mapper in mappers for f in (count_characters, count_words))]
"""


@pytest.mark.parametrize("start_method", [None, "spawn"])
def test_user_reward_can_use_process_pools(start_method, tmp_path):
    (tmp_path / "reward.py").write_text(f"{POOL_REWARD}\nSTART_METHOD = {start_method!r}\n")
    (tmp_path / "sibling.py").write_text("def count_words(text):\n    return 100 * len(text.split())\n")
    rewards = Rewards([f"{tmp_path}/reward.py:score_in_pools"], [], [create_prompt()])
    assert rewards([create_prompt()], ["a b"], [[]])[0].total == 2 * 203


# For each built-in reward: a prompt, a correct completion and an incorrect one. test_reward_judge.py covers the judges.
BUILT_IN_CASES = {
    "math": (create_prompt(), "It is 4.", "It is 5."),
    "math-strict": (create_prompt(), r"\boxed{4}", "It is 4."),
    "format": (create_prompt(), "<think>Add.</think><answer>4</answer>", "4"),
    "code": (create_prompt(test_list=["assert x == 4"]), "x = 4", "x = 5"),
    "ifeval": (create_prompt(instruction_id_list=["punctuation:no_comma"], kwargs=[{}]), "a b", "a, b"),
    "task": (create_prompt(verify=lambda text, row: float(text == row["answer"])), "4", "5"),
}


def copy_built_in(name, directory):
    """Copy the file of the built-in reward `name` to `directory`, and return the copy's --reward spec."""
    reward_class = resolve_name(BUILT_IN[name])
    return f"{shutil.copy(inspect.getfile(reward_class), directory)}:{reward_class.__name__}"


@pytest.mark.parametrize("name", [name for name in BUILT_IN if not name.startswith("judge")])
def test_copy_of_built_in_matches_built_in(name, tmp_path):
    prompt, correct, incorrect = BUILT_IN_CASES[name]
    prompts = [prompt, prompt, replace(prompt, opens_thinking=True)]
    texts = [correct, incorrect, correct]
    expected, actual = (  # the keys of `parts` are the reward names, which differ
        [replace(score, parts=list(score.parts.values())) for score in score_texts([spec], prompts, texts)]
        for spec in (name, copy_built_in(name, tmp_path))
    )
    assert actual == expected
    assert [score.total for score in actual] == [1, 0, 0]


@pytest.mark.parametrize("name", ["math", "math-strict", "code", "ifeval", "task"])
def test_copy_of_built_in_validates_rows(name, tmp_path):
    with pytest.raises(InputError, match=r"in sums, the \w+Reward reward needs"):
        Rewards([copy_built_in(name, tmp_path)], [], [create_prompt(answer=None)])


def test_user_reward_validates_rows_of_each_covered_dataset(write_reward):
    spec = write_reward("""
class f:
    def validate_rows(self, rows):
        if sum(row["level"] for row in rows) > 2:
            raise ValueError(f"rejects the levels {[row['level'] for row in rows]}")

    def __call__(self, completions):
        return [1] * len(completions)
""")
    prompts = [create_prompt("a", level=2), create_prompt("b", level=1)]
    assert compute_totals([spec], prompts, ["", ""]) == [1, 1]
    prompts.append(create_prompt("b", level=2))
    with pytest.raises(InputError, match=r"^in b, the f reward rejects the levels \[1, 2\]$"):
        Rewards([spec], [], prompts)
    assert compute_totals([f"{spec}@a", "math@b"], prompts, ["", "4", "5"]) == [1, 1, 0]


def test_user_validate_rows_receives_copies_and_reports_errors(write_reward):
    spec = write_reward("def f(level): return level\nf.validate_rows = lambda rows: rows[0].pop('tags').pop()")
    prompts = [create_prompt(level=2, tags=["a"])]
    assert compute_totals([spec], prompts, [""]) == [2] and prompts[0].row["tags"] == ["a"]
    with pytest.raises(InputError, match=r"raised KeyError: 'tags' at reward0\.py, line 2"):
        Rewards([spec], [], [create_prompt(level=2)])


@pytest.mark.parametrize(
    ("columns", "parameter", "expected"),
    [
        ({"answer": [76, 25]}, "answer", [76, 25]),
        ({"answer": 72}, "answer", 72),
        ({"answer": "48+24=72\n#### 72"}, "answer", "48+24=72\n#### 72"),
        ({"answer": "48+24=72\n#### 72"}, "extracted_answer", "72"),
        ({"choices": ["8", "11"], "answer": "11"}, "answer", "11"),
        ({"choices": ["8", "11"], "answer": "11"}, "extracted_answer", "B"),
        ({"solution": r"So \boxed{5}."}, "solution", r"So \boxed{5}."),
        ({"solution": r"So \boxed{5}."}, "answer", "5"),
        ({"ground_truth": [1, 2]}, "ground_truth", [1, 2]),
    ],
)
def test_user_reward_receives_columns_as_in_file(columns, parameter, expected, write_reward, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Which?", "completion": ""} | columns))
    trl = write_reward(f"def f(completions, {parameter}, **rest): return [{parameter} == [{expected!r}]]")
    verl = write_reward(f"def f(solution_str, {parameter}): return {parameter} == {expected!r}")
    main([str(tmp_path / "rows.jsonl"), "--reward", trl, verl])
    assert capsys.readouterr().out == "2.0\n"


def test_rewards_reject_extracted_answer_for_dataset_without_answers():
    with pytest.raises(InputError, match="takes extracted_answer, but the columns of sums are: prompt"):
        Rewards([lambda extracted_answer: [0]], [], [create_prompt(answer=None)])


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [("", [True, False]), ("f.is_binary = True", [True, True]), ("f.is_binary = False", [False, False])],
)
def test_user_reward_is_binary_overrides_detection_by_value(declaration, expected, write_reward):
    spec = write_reward(f"def f(completions): return [1, 0.5]\n{declaration}")
    assert [score.is_verdict for score in score_texts([spec], [create_prompt()] * 2, ["", ""])] == expected


def test_user_reward_receives_copies_of_rows(write_reward):
    spec = write_reward("def f(rows): return [row.pop('level') + len(row['prompt']) for row in rows]")
    prompts = [create_prompt(level=10), create_prompt(prompt=CHAT, level=20)]
    assert compute_totals([spec], prompts, ["", ""]) == [16, 21]
    assert [prompt.row["level"] for prompt in prompts] == [10, 20]


@pytest.mark.parametrize(
    "source",
    [
        "def f(completions): return [FAILED, None, 2]",
        "def f(solution_str): return {'score': [FAILED, None, 2][len(solution_str)]}",
    ],
)
def test_user_reward_failed_makes_total_nan_unlike_none(source, write_reward):
    spec = write_reward(f"from plainrl.rewards import FAILED\n{source}")
    failed, skipped, scored = score_texts(["format", spec], [create_prompt()] * 3, ["", "a", "ab"])
    assert math.isnan(failed.total) and math.isnan(failed.parts["f"]) and skipped.parts == {"format": 0}
    assert (skipped.total, scored.total) == (0, 2)
