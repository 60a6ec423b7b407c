"""--agent with the official vLLM wheel as the sampler."""

import json

import pytest
import test_real_vllm
from test_real_vllm import WORKER, read_logprob_gaps

import forks
import toy

task = test_real_vllm.task


@pytest.mark.slow
def test_agent_trains_through_endpoint(task):
    task |= dict(agent="tests/toy_agent.py", reward=(), max_turns=3, steps=3, prompts_per_step=2, update_epochs=1)
    forks.run_python_file(WORKER, "variants.multi_turn", json.dumps(task))
    rows = toy.read_log(task["run_dir"])
    assert [(row["reward/calls"], row["failed_fraction"]) for row in rows] == [(3, 0)] * 3
    assert max(read_logprob_gaps(task)) < 1e-3 and all(row["grad_norm"] > 0 for row in rows)
