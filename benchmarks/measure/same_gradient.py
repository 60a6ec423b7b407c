"""Replay the rollout of one grpo.py step in TRL, and compare the two gradients.

python -m benchmarks.measure.same_gradient
"""

from typing import Any
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import grpo
from benchmarks.measure.trl_peer import TrlTrainer
from benchmarks.measure.workloads import HASH_REWARD, train_without_saving


def main() -> None:
    gradients: list[torch.Tensor] = []

    def record_gradient(model: Any) -> None:
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]).double())

    arguments: dict[str, Any] = dict(steps=1, prompts_per_step=2, reward=HASH_REWARD, max_grad_norm=1e6)
    arguments |= dict(eval_every=0, log_samples=-1, precision="float32")
    args = grpo.Args(**arguments)
    model = grpo.load_model(args, trainable=True)
    with (
        patch.object(grpo, "load_model", return_value=model),
        register_optimizer_step_pre_hook(lambda *_: record_gradient(model)),
    ):
        _, samples = train_without_saving("grpo", arguments)

    def replay_rollout(prompt_ids: list[list[int]], *_: Any, **__: Any) -> Any:
        assert prompt_ids == [sample["prompt_ids"] for sample in samples]
        return [sample["completion_ids"] for sample in samples], None, None

    trl_trainer = TrlTrainer(args, micro_batch_size=8, generation="generate")
    with (
        patch.object(trl_trainer, "_generate_single_turn", replay_rollout),
        register_optimizer_step_pre_hook(lambda *_: record_gradient(trl_trainer.model)),
    ):
        trl_trainer.train()
    plainrl_gradient, trl_gradient = gradients
    rescaled = (
        trl_gradient * plainrl_gradient.norm() / trl_gradient.norm()
    )  # TRL adds 1e-4 to the group's std, where grpo.py adds 1e-6
    print(f"relative difference: {(plainrl_gradient - trl_gradient).norm() / plainrl_gradient.norm():.1e}")
    print(f"at equal norm: {(plainrl_gradient - rescaled).norm() / plainrl_gradient.norm():.1e}")


if __name__ == "__main__":
    main()
