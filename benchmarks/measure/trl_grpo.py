"""Train TRL's GRPOTrainer with grpo.py's flags, and write a run directory, so that a sweep can compare the two.

python -m benchmarks.measure.trl_grpo --steps 15

The evaluation is grpo.py's own. No weights are saved, so an interrupted run starts again.
"""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers
import tyro

import grpo
from benchmarks.measure.trl_peer import TrlTrainer
from plainrl.runs import RunDirectory
from plainrl.runs.logs import METRICS, append_rows
from utils.dataset import compute_max_model_length, load_prompts
from utils.rewards import Rewards
from utils.sampler import TorchSampler
from utils.tokenization import build_stop_criteria, load_tokenizer

METRIC_NAMES = {  # TRL's name -> PlainRL's. TRL's entropy is exact; grpo.py estimates it from sampled tokens.
    "completions/mean_length": "completion_length",
    "completions/clipped_ratio": "truncated_fraction",
    **{name: name for name in ("reward", "entropy", "loss", "grad_norm", "kl")},
}


class RunRecorder(transformers.TrainerCallback):
    def __init__(self, trl_trainer: TrlTrainer, args: grpo.Args) -> None:
        self.trl_trainer = trl_trainer
        self.run = RunDirectory(args, Path(__file__))
        self.tokenizer = load_tokenizer(args)
        self.prompts = load_prompts(args, self.tokenizer, self.run.data)[1]
        self.rewards = Rewards(args.reward, args.reward_weights, self.prompts)
        self.run.start(trl_trainer.model, self.tokenizer)
        self.evaluate(0)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "reward" in (logs := kwargs["logs"]):
            metrics = {name: logs[trl_name] for trl_name, name in METRIC_NAMES.items() if trl_name in logs}
            append_rows(
                self.run.directory / METRICS, [{"step": state.global_step} | metrics | self.trl_trainer.timer.steps[-1]]
            )
            self.evaluate(state.global_step)

    def evaluate(self, step: int) -> None:
        if not self.prompts:
            return
        args = self.run.args
        max_length = compute_max_model_length(self.prompts, args)
        sampler = TorchSampler(
            self.trl_trainer.model, build_stop_criteria(self.trl_trainer.model, self.tokenizer), max_length, args
        )
        with patch("plainrl.runs.run_directory.save_model"):
            grpo.evaluate_if_due(step, self.run, sampler, self.prompts, self.rewards, self.tokenizer)


if __name__ == "__main__":
    args = tyro.cli(grpo.Args)
    args.exp_name = "trl_grpo"
    trl_trainer = TrlTrainer(args, micro_batch_size=args.group_size, generation="generate")
    trl_trainer.add_callback(RunRecorder(trl_trainer, args))
    trl_trainer.train()
