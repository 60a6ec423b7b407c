"""A logged sample has everything that its rewards received, so `plainrl score` reproduces its reward."""

import datetime
import json
import math
import random
from decimal import Decimal

import pytest

import grpo
import toy
from plainrl.cli.score import main
from plainrl.data import Prompt
from plainrl.data.loading import load_rows
from plainrl.data.tasks import get_task
from plainrl.runs.logs import append_rows, to_json_line
from plainrl.runs.samples import build_sample_row
from plainrl.runs.serialization import decode_value, encode_value
from utils.completions import Completion, Turn
from utils.rewards import Rewards

# The score depends on every argument.
CHECKSUM_REWARD = """
from zlib import crc32

def f(raw_answer, extracted_answer, opens_thinking, groups, trainer_state, log_metric, log_extra, **columns):
    columns |= {"raw": raw_answer, "extracted": extracted_answer, "opens": opens_thinking}
    rows = zip(*(columns[name] for name in sorted(columns)))
    return [crc32(repr((row, trainer_state, groups.count(group))).encode()) % 1000 for row, group in zip(rows, groups)]
"""


def score_file(path, capsys, *flags):
    capsys.readouterr()
    main([str(path), *flags])
    return list(map(float, capsys.readouterr().out.split()))


def write_samples(path, prompts, texts):
    scores = Rewards([], [], prompts)(prompts, texts, [[]] * len(texts))
    completions = [Completion(prompt, 0, text=text, score=score) for prompt, text, score in zip(prompts, texts, scores)]
    append_rows(path, [build_sample_row(1, 0, completion) for completion in completions])


def test_score_command_reproduces_rewards_of_run(task, tmp_path, capsys):
    rows = [
        {
            "question": f"{i} 1",
            "answer": f"Add.\n#### {i}",
            "reward": [i],
            "source": {1: (i,)},
            "day": datetime.date(2030, 1, i),
        }
        for i in range(1, 6)
    ]
    (tmp_path / "reward.py").write_text(CHECKSUM_REWARD)
    spec = f"{tmp_path}/reward.py:f"
    flags = dict(steps=2, prompts_per_step=2, group_size=2, max_new_tokens=3, eval_samples=2, log_samples=-1)
    run = grpo.train(grpo.Args(model=task["model"], dataset=rows, reward=spec, run_dir=str(tmp_path / "run"), **flags))
    for log in ("samples", "eval_samples"):
        expected = [row["reward"] for row in toy.read_log(run, log)]
        assert score_file(run / f"{log}.jsonl", capsys, "--reward", spec) == expected and len(set(expected)) > 1


def test_score_command_restores_verifier_accepted_answers_and_open_reasoning(tmp_path, capsys):
    task_row = load_rows("arithmetic")[0]
    [row] = load_rows([{"question": "Which?", "answers": ["sodium", "natrium"]}])
    prompts = [Prompt([], task_row, "arithmetic", get_task("arithmetic").verify)]
    prompts += [Prompt([], row, "rows", opens_thinking=is_open) for is_open in (False, True)]
    write_samples(tmp_path / "samples.jsonl", prompts, [task_row["answer"], "natrium", "natrium"])
    assert score_file(tmp_path / "samples.jsonl", capsys) == [1, 1, 0]
    assert score_file(tmp_path / "samples.jsonl", capsys, "--reward", "task@arithmetic", "math@rows") == [1, 1, 0]


def test_score_command_rejects_values_that_sample_lacks(tmp_path, capsys):
    path = tmp_path / "samples.jsonl"
    (tmp_path / "reward.py").write_text("def f(board): ...\ndef g(raw_answer): ...")
    write_samples(path, [Prompt([], {"prompt": "?", "answer": "4", "board": object()}, "rows")], ["4"])
    with pytest.raises(SystemExit, match="takes board"):
        score_file(path, capsys, "--reward", f"{tmp_path}/reward.py:f")

    sample = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in sample.items() if not key.endswith("_columns")}))
    assert score_file(path, capsys) == [1]
    with pytest.raises(SystemExit, match="takes raw_answer"):
        score_file(path, capsys, "--reward", f"{tmp_path}/reward.py:g")

    path.write_text(json.dumps(sample | {"turns": [vars(Turn("?", "4", (0, 1)))]}))
    with pytest.raises(SystemExit, match="is an episode"):
        score_file(path, capsys)


def test_decode_value_inverts_encode_value():
    rng = random.Random(0)
    scalars = [None, True, 3, 2.0, math.inf, "$type", "value", b"\xff", Decimal("1.50"), datetime.timedelta(-1, 5, 7)]
    scalars += [datetime.date(2030, 1, 2), datetime.datetime(2030, 1, 2, 3, tzinfo=datetime.UTC), datetime.time(4, 5)]

    def create_value(depth):
        kind = rng.choice([list, tuple, dict, set, None]) if depth else None
        if kind is dict:
            return {rng.choice([*scalars, (1, 2)]): create_value(depth - 1) for _ in range(rng.randrange(3))}
        if kind in (list, tuple):
            return kind(create_value(depth - 1) for _ in range(rng.randrange(3)))
        return {rng.choice(scalars)} if kind else rng.choice([*scalars, math.nan])

    for value in (create_value(3) for _ in range(500)):
        assert repr(decode_value(json.loads(to_json_line({"value": encode_value(value)}))["value"])) == repr(value)


@pytest.mark.parametrize(("is_earlier_release", "expected"), [(False, len("Add.\n#### 4")), (True, len("4"))])
def test_resumed_run_keeps_meaning_of_answer(is_earlier_release, expected, task, tmp_path):
    def get_answer_lengths(answer):
        return list(map(len, answer))

    flags = dict(model=task["model"], dataset=[{"prompt": "1 3", "answer": "Add.\n#### 4"}], reward=get_answer_lengths)
    flags |= dict(prompts_per_step=1, group_size=2, max_new_tokens=2, eval_every=0, run_dir=str(tmp_path))
    grpo.train(grpo.Args(**flags, steps=1))
    if is_earlier_release:
        config = toy.read_config(tmp_path)
        del config["data"]["reader_version"]
        (tmp_path / "config.json").write_text(json.dumps(config))
    grpo.train(grpo.Args(**flags, steps=2, resume=True))
    assert toy.read_log(tmp_path)[-1]["reward"] == expected
