"""Continued generation with real vLLM: partial rollouts from an earlier step, and an agent's cached earlier turns."""

import json
import re

import pytest
import test_real_vllm
from test_real_vllm import WORKER, read_logprob_gaps

import forks
import toy

task = test_real_vllm.task


@pytest.mark.slow
def test_partial_rollouts_run_on_two_engines(task):
    task |= dict(steps=6, prompts_per_step=2, group_size=3, oversample=3, max_new_tokens=10, learning_rate=1e-4)
    task |= dict(reward=(toy.get_reward_spec("noisy"),), stop=["c d", "e e", "f g", "h a"])
    output = forks.run_python_file(WORKER, "variants.partial_rollouts", json.dumps(task), processes=2)
    metrics, rows = toy.read_log(task["run_dir"]), toy.read_log(task["run_dir"], "samples")
    assert (
        max(read_logprob_gaps(task)) < 1e-3 < max(row["stale_logprob_gap"] for row in metrics)
        and "WARNING:" not in output
    )
    assert all(len(row["completion_ids"]) == 10 for row in rows if row["truncated"])
    assert max(len(row["completion_ids"]) for row in rows) <= 10 and len(rows) == 36
    assert not any(f"{string} " in row["completion"] for row in rows for string in task["stop"])


def test_multi_turn_reuses_prefix_cache(task):
    """Each observation is longer than a KV cache block, so the third turn reuses blocks from the second."""
    task = toy.build_args(toy.multi_turn, task) | dict(
        environment=toy.get_environment_spec("LongReplies"), max_episode_tokens=512
    )
    task |= dict(steps=2, prompts_per_step=1, group_size=2, max_turns=4)
    output = forks.run_python_file(WORKER, "variants.multi_turn", json.dumps(task), "report_cache_hits")
    assert re.findall(r"cached tokens: (\d+)", output) == ["0", "0", "128", "256"] * 2
    assert max(read_logprob_gaps(task)) < 1e-3
