"""The files of examples/verifiers/ and examples/spans/, called as a run calls them."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import grpo
import toy
from examples.spans import particle_filter, sweet_rl
from paper_scripts import load_paper
from plainrl import InputError
from plainrl.cli.lab import LAB_DIRECTORY
from plainrl.data import Prompt
from plainrl.rewards.user_files import import_file
from supervised import dpo, sft
from utils.rewards import Rewards

EXAMPLES = toy.ROOT / "examples"
LAB_FLAGS = dict(model=str(LAB_DIRECTORY / "second"), steps=1, eval_every=0, save_every=0, learning_rate=1.5e-3)
LAB_REWARDS = tuple(f"{LAB_DIRECTORY / 'working_rewards.py'}:{name}" for name in ("right", "brief"))


def score_texts(spec, texts, **columns):
    prompts = [Prompt([], {"prompt": "7 +1 *2", "answer": "16"} | columns, "rows")] * len(texts)
    rewards = Rewards([str(EXAMPLES / spec)], [], prompts, allow_spans=True)
    return rewards(prompts, texts, [[]] * len(texts), [0] * len(texts))


def train_and_read_metrics(script, directory, **flags):
    metrics = toy.read_log(toy.train(script, LAB_FLAGS, directory, **flags))[-1]
    assert 0 < metrics["grad_norm"] < math.inf
    return metrics


@pytest.fixture(scope="module")
def samples_path(tmp_path_factory):
    flags = dict(dataset=("chains-easy",), reward=LAB_REWARDS, prompts_per_step=12, log_samples=-1)
    return toy.train(grpo, LAB_FLAGS, tmp_path_factory.mktemp("samples"), **flags) / "samples.jsonl"


@pytest.fixture
def judge_replies(monkeypatch):
    """A mock judge on the loopback interface. It sends the value of the first key that occurs in the request."""
    replies = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
            content = next(reply for key, reply in replies.items() if key in request)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": content}}]}).encode())

        def do_GET(self):
            self.send_error(404)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(HTTPServer, "request_queue_size", 32)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        for name, value in {"JUDGE_URL": url, "JUDGE_MODEL": "judge", "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        yield replies
        server.shutdown()


# Verifiers ============================================================================================================


@pytest.mark.parametrize("name, dataset", [("soft_verifier", "chains-easy"), ("rlbff", "{}:load_lab_prompts")])
def test_verifier_is_trained_and_then_trains_a_policy(name, dataset, samples_path, tmp_path):
    example = EXAMPLES / "verifiers" / f"{name}.py"
    train_and_read_metrics(sft, tmp_path / "verifier", dataset=(f"{example}:load_lab_rows:{samples_path}",))
    reward = f"{example}:load_lab_verifier:{tmp_path / 'verifier' / 'model'}"
    train_and_read_metrics(grpo, tmp_path / "policy", dataset=(dataset.format(example),), reward=(reward,))


def test_cooper_default_template_is_the_soft_verifier_template():
    assert load_paper("cooper").Args.reference_template == import_file(EXAMPLES / "verifiers/soft_verifier.py").TEMPLATE


def test_critique_coder_rewards_the_last_label_of_critique_rows_only(samples_path, tmp_path):
    texts = [r"\conclusion{F}, or rather \conclusion{T}", r"\conclusion{F}", "It is correct."]
    spec = "verifiers/critique_coder.py:score_critiques"
    assert [score.total for score in score_texts(spec, texts, completion=r"\conclusion{T}")] == [1, 0, 0]
    assert not score_texts(spec, texts)[0].parts
    example = EXAMPLES / "verifiers" / "critique_coder.py"
    flags = dict(dataset=("chains-easy", f"{example}:load_lab_rows:{samples_path}"), dataset_weights=(4, 1))
    flags |= dict(reward=("task@chains-easy", f"{example}:score_lab_critiques"), prompts_per_step=10, max_new_tokens=36)
    train_and_read_metrics(grpo, tmp_path, log_samples=-1, **flags)
    reward_names = [tuple(sample["parts"]) for sample in toy.read_log(tmp_path, "samples")]
    assert (reward_names.count(("task@chains-easy",)), reward_names.count(("score_lab_critiques",))) == (64, 16)


def test_rm_r1_needs_exactly_the_correct_tag_near_the_end(tmp_path):
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "q", "chosen": "good", "rejected": "bad"}))
    a, b = (row["answer"] for row in import_file(EXAMPLES / "verifiers/rm_r1.py").load_rows(f"{tmp_path}/pairs.jsonl"))
    texts = [a, b, a + b, a + "." * 80, b + "." * 80 + a]
    scores = score_texts("verifiers/rm_r1.py:score_verdict", texts, answer=a)
    assert [score.total for score in scores] == [1, -1, -1, -1, 1]


def test_one_shot_cft_has_a_loss_only_on_critiques(judge_replies, samples_path, tmp_path):
    judge_replies[""] = "3 = 4"
    dataset = (f"{EXAMPLES / 'verifiers' / 'one_shot_cft.py'}:load_rows:{samples_path}",)
    args = sft.Args(**LAB_FLAGS, dataset=dataset)
    tokenizer = sft.load_tokenizer(args)
    examples, _ = sft.load_examples(args, tokenizer, {}, "sft")
    assert {tokenizer.decode(reply.ids) for reply in sft.get_replies(list(examples))} == {"3 = 4 <eos>"}
    train_and_read_metrics(sft, tmp_path, dataset=dataset)


# Spans ================================================================================================================


def test_clip_delta_rewards_sum_to_the_first_clipped_score():
    compute_step_rewards = import_file(EXAMPLES / "spans" / "clip_delta.py").compute_step_rewards
    assert compute_step_rewards([0.9, 0.2, 0.7], eta=0.6) == pytest.approx([0.4, -0.4, 0])
    assert sum(compute_step_rewards([0.1, 0.2, 0.7], eta=0.6)) == pytest.approx(-0.5)


@pytest.mark.parametrize("name, expected", [("raw", [1.8, 3.6, 1, 0]), ("clip_delta", [0, 0, -0.7, 0])])
def test_repeating_a_step_raises_only_the_raw_reward(name, expected):
    texts = ["7 +1 = 8 *2 = 16", "7 +1 = 8 = 8 = 8 *2 = 16", "7 +1 = 9 *2 = 18", ""]
    scores = score_texts(f"spans/clip_delta.py:{name}", texts)
    assert [sum(value for *_, value in score.spans) for score in scores] == pytest.approx(expected)


def test_lab_steps_penalise_wrong_results_and_wrong_operations():
    scores = score_texts("spans/lab_steps.py:penalize_errors", ["7 +1 = 9 *2 = 18 = 17", "7 *2 = 14"])
    assert [score.spans for score in scores] == [[(7, 8, -1), (20, 21, -1)], [(8, 9, -1)]]


@pytest.mark.parametrize(
    "program, expected_score, penalized_text",
    [
        ("def f(x):\n    return x * x\n", 1, None),
        ("def f(x):\n    return 2 * x\n", 0.35, None),
        ("def f(x):\n    y = x\n    return y +\n", -1, "    return y +\n"),
        ("def g(x):\n    return 1 / x\ndef f(x):\n    return g(x)\n", -0.6, "    return 1 / x\n"),
        ("  def f(x):\r\n    assert x\r\n    return x\r\n", -0.6, "    assert x\r\n"),
        ("def other(x):\n    return x\n", -0.6, None),
        ("def f(x):\n    return f(x)\n", -0.6, "def f(x):\n    return f(x)\n"),
        ("import os\nos._exit(0)\n", -0.6, "import os\nos._exit(0)\n"),
    ],
)
def test_rltf_scores_and_error_spans(program, expected_score, penalized_text):
    text = f"<think>x</think>Here é:\n```python\n{program}```\nDone."
    tests = [f"assert f({x}) == {x * x}" for x in range(4)]
    [score] = score_texts("spans/rltf.py:UnitTestFeedback", [text], test_list=tests)
    assert score.total == pytest.approx(expected_score)
    assert [(text[start:end], value) for start, end, value in score.spans] == [(penalized_text, -0.3)] * bool(
        penalized_text
    )


def test_text2grad_locates_the_phrases_of_a_judge(judge_replies):
    judgment = {"critique": "c is wrong", "good": ["a"], "poor": ["c", "absent"]}
    judge_replies |= {"a b c": f"```json\n{json.dumps(judgment)}\n```", "": "no JSON"}
    judged, unjudged = score_texts("spans/text2grad.py:PhraseJudge", ["a b c a", "x"])
    assert judged.spans == [(0, 1, 1), (4, 5, -1)] and judged.extras == {"unmatched_fraction": pytest.approx(1 / 3)}
    assert math.isnan(unjudged.total)
    with pytest.raises(InputError, match="no reply of the judge is JSON"):
        score_texts("spans/text2grad.py:PhraseJudge", ["x"])


def test_ssrl_reward_weights_exact_match_and_format():
    search = "<think>a</think>\n<search>q</search><information>i</information>"
    texts = [f"{search}<answer>The fox.</answer>", "<answer>fox</answer>", f"{search}<answer>hen</answer>"]
    texts += ["<think>a</think><search>q</search><answer>hen</answer>"]
    scores = score_texts("spans/ssrl.py:self_search", texts, answer="Fox")
    assert [score.total for score in scores] == pytest.approx([1, 0.9, 0.1, 0])


def test_particle_filter_resamples_by_odds_and_beats_one_sample():
    assert particle_filter.compute_resampling_probabilities([0.8, 0.5]) == pytest.approx([0.8, 0.2])
    accuracies = particle_filter.main(particle_counts=(1, 8), max_prompts=40)
    assert accuracies[8] > accuracies[1] + 0.2


def test_sweet_rl_trains_a_critic_and_then_a_policy_that_never_sees_the_secret(tmp_path):
    assert sweet_rl.compute_turn_score([-1, -2], [-2, -4]) == 1.5
    options = dict(model=LAB_FLAGS["model"], max_new_tokens=2)
    episodes_path, turns_path = tmp_path / "episodes.jsonl", tmp_path / "turns.jsonl"
    sweet_rl.main(episodes_path, **options)
    with pytest.raises(InputError, match="must be a new file"):
        sweet_rl.main(episodes_path, **options)
    for pair in toy.read_log(tmp_path, "episodes"):
        secret = pair["prompt"][0]["content"].split()[1]
        assert secret in pair["chosen"][-1]["content"]
    train_and_read_metrics(load_paper("sweet_rl"), tmp_path / "critic", dataset=(str(episodes_path),))
    sweet_rl.main(turns_path, critic=str(tmp_path / "critic" / "model"), episode_count=4, **options)
    assert len(toy.read_log(tmp_path, "turns")) == 16 and "Secret" not in turns_path.read_text()
    train_and_read_metrics(dpo, tmp_path / "policy", dataset=(str(turns_path),))
