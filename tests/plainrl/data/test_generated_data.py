"""--dataset FILE.py:FUNCTION, and holding out whole documents."""

import json
import random
import shutil

import pytest

import forks
import grpo
import toy
from plainrl import InputError
from plainrl.data import DataSource
from plainrl.data.generated import get_stored_path, is_function_spec, parse_function_spec
from plainrl.data.loading import get_source_names, load_rows
from supervised import sft

READ_FILE = """
import json, pathlib

def prompts(path):
    with open(pathlib.Path(__file__).with_name("calls.txt"), "a") as calls:
        calls.write("call\\n")
    return map(json.loads, pathlib.Path(path).read_text().splitlines())
"""


def write_function(directory, source):
    (directory / "rows.py").write_text(source)
    return str(directory / "rows.py")


def count_calls(directory):
    return len((directory / "calls.txt").read_text().splitlines())


def test_function_that_returns_rows_of_file_trains_as_file_does(task, tmp_path):
    spec = f"{write_function(tmp_path, READ_FILE)}:prompts:{task['dataset'][0]}"
    task = task | dict(steps=2, eval_every=1)
    from_file = toy.train(grpo, task, tmp_path / "file")
    from_function = toy.train(grpo, task, tmp_path / "function", dataset=(spec,))
    assert toy.read_run_results(from_function) == toy.read_run_results(from_file)
    assert count_calls(tmp_path) == 1


def test_resume_reads_stored_rows_and_needs_all_of_them(task, tmp_path):
    spec = f"{write_function(tmp_path, READ_FILE)}:prompts:{task['dataset'][0]}"
    task = task | dict(dataset=(spec,), save_every=1)
    uninterrupted = toy.train(grpo, task, tmp_path / "uninterrupted", steps=2)
    toy.train(grpo, task, tmp_path / "run", steps=1)
    shutil.copytree(tmp_path / "run", tmp_path / "damaged")
    write_function(tmp_path, "raise RuntimeError('a resume must not import this')")
    resumed = toy.train(grpo, task, tmp_path / "run", steps=2, resume=True)
    assert toy.read_run_results(resumed)[1:] == toy.read_run_results(uninterrupted)[1:]
    get_stored_path(tmp_path / "damaged", spec).unlink()
    with pytest.raises(InputError, match="has 0 of the 20 rows"):
        toy.train(grpo, task, tmp_path / "damaged", steps=2, resume=True)


def test_prompts_and_demonstrations_share_one_call(variant_task, tmp_path):
    spec = f"{write_function(tmp_path, READ_FILE)}:prompts:{variant_task['dataset'][0]}"
    toy.train(toy.chord, toy.build_args(toy.chord, variant_task), tmp_path / "run", dataset=(spec,), steps=1)
    assert count_calls(tmp_path) == 1


@pytest.mark.slow
def test_only_rank_zero_calls_function(task, tmp_path):
    spec = f"{write_function(tmp_path, READ_FILE)}:prompts:{task['dataset'][0]}"
    flags = toy.format_flags(task | dict(dataset=(spec,), steps=1, run_dir=str(tmp_path / "run")))
    forks.run_python_file("grpo.py", *flags, processes=2)
    assert count_calls(tmp_path) == 1
    assert len(get_stored_path(tmp_path / "run", spec).read_text().splitlines()) == 20


def test_global_generators_are_seeded_and_restored(tmp_path, capsys):
    source = "import random, numpy\ndef f():\n    print('noise')\n"
    source += "    yield {'prompt': str(random.random()), 'answer': '1', 'draw': numpy.random.rand(2)}"
    spec = f"{write_function(tmp_path, source)}:f"
    state = random.getstate()
    first = load_rows(spec)
    assert random.getstate() == state and capsys.readouterr().out == ""
    random.random()
    assert load_rows(spec) == first and isinstance(first[0]["draw"], list)


@pytest.mark.parametrize(
    "body, suffix, message",
    [
        ("return [{'prompt': 'a'}]", "", "FUNCTION with one of: f"),
        ("return [{'prompt': 'a'}]", ":g", "FUNCTION with one of: f"),
        ("return [{'prompt': 'a'}]", ":f:1", "too many positional arguments"),
        ("return 1 / 0", ":f", "raised ZeroDivisionError: division by zero at rows.py, line 2"),
        ("yield {}['key']", ":f", "raised KeyError: 'key' at rows.py, line 2"),
        ("pass", ":f", "returned None"),
        ("return 'text'", ":f", "returned 'text'"),
        ("return []", ":f", "has no rows"),
        ("return ['a']", ":f", "row 1: a row must be an object"),
        ("return [{'prompt': 'a', 'check': len}]", ":f", "row 1 cannot be stored as JSON.*builtin_function"),
        ("while True: yield {'prompt': 'a'}", ":f", "more than the limit of 50 rows"),
    ],
)
def test_invalid_function_raises_input_error(body, suffix, message, tmp_path, monkeypatch):
    monkeypatch.setattr("plainrl.data.limits.MAX_ROW_COUNT", 50)
    with pytest.raises(InputError, match=message):
        load_rows(write_function(tmp_path, f"def f():\n    {body}") + suffix)


def test_spec_round_trips_any_argument():
    rng = random.Random(0)
    for _ in range(300):
        file = rng.choice(["a.py", "dir.pyx/a b.py", "C:\\data\\a.py"])
        argument = "".join(rng.choices([":", "x.py", "/", " ", "@", "t.jsonl", "\n"], k=rng.randrange(6)))
        assert parse_function_spec(f"{file}:make:{argument}") == (file, "make", argument)
        assert get_source_names([f"{file}:make:{argument}"]) == ["make"]
    assert not any(map(is_function_spec, ["a.py.jsonl", "openai/gsm8k:main", "reasoning-gym:chain_sum", [{}]]))


def create_document_rows(rng):
    counts = [rng.randint(1, 6) for _ in range(rng.randint(3, 30))]
    pairs = [(document, index) for document, count in enumerate(counts) for index in range(count)]
    return [{"prompt": f"a {document} {index}", "answer": "b", "document_id": document} for document, index in pairs]


def test_held_out_documents_are_not_trained_on_and_survive_resume(task):
    rng = random.Random(0)
    tokenizer = DataSource(task["model"]).model_source.load_tokenizer(None)
    for _ in range(20):
        rows = create_document_rows(rng)
        source = DataSource(task["model"], dataset=(rows,), eval_every=1, eval_prompts=rng.choice([1, 3, 100]))
        [train], held_out = source.load_split(tokenizer, record := {}, show_example=False)
        eval_ids = {prompt.row["document_id"] for prompt in held_out}
        assert eval_ids and [p.text for p in train] == [r["prompt"] for r in rows if r["document_id"] not in eval_ids]
        assert source.load_split(tokenizer, json.loads(json.dumps(record)), show_example=False) == ([train], held_out)


def test_supervised_script_holds_out_entire_documents(task):
    rows = [{"prompt": f"a {i}", "completion": "b c", "document_id": i // 5} for i in range(50)]
    source = DataSource(task["model"], dataset=(rows,), eval_every=1)
    [train], held_out = source.load_examples(source.model_source.load_tokenizer(None), {}, sft.Args.exp_name, 64)
    train_ids, eval_ids = ({int(prompt.text.split()[1]) // 5 for prompt in part} for part in (train, held_out))
    assert (len(train_ids), len(eval_ids)) == (8, 2) and train_ids.isdisjoint(eval_ids)
