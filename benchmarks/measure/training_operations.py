"""The timed operations that need a model: a step of each script, an evaluation and a save."""

import tempfile
import time
from functools import partial
from typing import Any
from unittest.mock import patch

import grpo
from benchmarks.measure import trl_supervised
from benchmarks.measure.data_operations import Seconds
from benchmarks.measure.trl_peer import TrlTrainer
from benchmarks.measure.workloads import HASH_REWARD, NO_OUTPUT_FLAGS, train_without_saving

TRL_MICRO_BATCH_SIZE = 4


def time_supervised_step(script: str, prompt_sentences: int, reply_sentences: int) -> Seconds:
    """The second step, on 8 rows."""
    rows = trl_supervised.make_rows(script, 8, prompt_sentences, reply_sentences)
    options = trl_supervised.CASES[script][2]
    with tempfile.TemporaryDirectory() as directory:
        arguments = (script, trl_supervised.save_model(script, grpo.Args.model, directory), rows, 2)
        ours = trl_supervised.measure_step_seconds(partial(trl_supervised.run_plainrl, *arguments))
        train_trl = partial(trl_supervised.run_trl, *arguments, TRL_MICRO_BATCH_SIZE, **options)
        return ours, trl_supervised.measure_step_seconds(train_trl)


def time_ppo_step(prompt_count: int, max_new_tokens: int) -> Seconds:
    flags = dict(steps=1, prompts_per_step=prompt_count, max_new_tokens=max_new_tokens, reward=HASH_REWARD)
    [step], _ = train_without_saving("ppo", flags | NO_OUTPUT_FLAGS)
    return step["time/step"], None


def time_call(owner: Any, name: str, action: Any) -> float:
    """The total time that `action()` spends in the method or function `name` of `owner`."""
    function, durations = getattr(owner, name), []

    def call_timed(*arguments: Any, **options: Any) -> Any:
        start_time = time.perf_counter()
        result = function(*arguments, **options)
        durations.append(time.perf_counter() - start_time)
        return result

    with patch.object(owner, name, call_timed):
        action()
    return sum(durations)


def time_evaluation(problem_count: int) -> Seconds:
    """One completion of each problem. TRL's `evaluate` also computes a loss, which is not counted."""
    flags: dict[str, Any] = dict(steps=0, eval_prompts=problem_count)
    ours = time_call(grpo, "evaluate_if_due", partial(train_without_saving, "grpo", flags))
    trainer: Any = TrlTrainer(grpo.Args(steps=1, prompts_per_step=problem_count), 8, "generate")
    trainer.num_generations_eval = trainer.args.num_generations_eval = 1
    trainer.args.per_device_eval_batch_size = min(problem_count, 100)
    trainer.timer.steps.append({})
    with patch.object(trainer, "prediction_step", lambda _, inputs, *__, **___: generate_only(trainer, inputs)):
        return ours, time_call(trainer, "_generate", partial(trainer.evaluate, trainer.train_dataset))


def generate_only(trainer: TrlTrainer, inputs: list[dict[str, Any]]) -> tuple[None, None, None]:
    trainer._generate([row["prompt"] for row in inputs])
    return None, None, None


def time_save() -> Seconds:
    """A checkpoint with the optimiser's state, after one step."""
    flags: dict[str, Any] = dict(steps=1, prompts_per_step=1, max_new_tokens=2, reward=HASH_REWARD, eval_every=0)
    with tempfile.TemporaryDirectory() as directory:
        ours = time_call(grpo.RunDirectory, "save_if_due", partial(grpo.train, grpo.Args(**flags, run_dir=directory)))
    trainer = TrlTrainer(grpo.Args(**flags), 8, "generate")
    trainer.train()
    with tempfile.TemporaryDirectory() as trainer.args.output_dir:
        return ours, time_call(trainer, "_save_checkpoint", lambda: trainer._save_checkpoint(trainer.model, None))
