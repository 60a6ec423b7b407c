"""Run verl's loss functions and PlainRL's on the same random batches, and print the largest relative differences.

pip install --no-deps --ignore-requires-python --target runs/verl verl==0.9.1
python -m benchmarks.measure.verl_losses runs/verl
"""

import __future__

import argparse
import ast
import runpy
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

from plainrl.paths import find_script

BATCH_COUNT = 200
GROUP_COUNT, GROUP_SIZE, MAX_TOKENS = 4, 6, 12
AGGREGATIONS = {"sequence": "seq-mean-token-mean", "token": "token-mean", "constant": "seq-mean-token-sum-norm"}
# PlainRL's script and its flags, then verl's loss and its settings.
LOSSES: list[tuple[str, dict[str, Any], str, dict[str, float]]] = [
    ("dual_clip", {}, "vanilla", {"clip_ratio": 0.2}),
    (
        "sapo",
        {"loss_aggregation": "sequence"},
        "sapo",
        {"tau_pos": 1.0, "tau_neg": 1.05},
    ),  # verl has no other aggregation
    ("dppo", {}, "dppo_tv", {"clip_ratio": 0.15}),
    ("dppo", {"divergence": "kl"}, "dppo_kl", {"clip_ratio": 0.05}),
    ("gspo", {}, "gspo", {"clip_ratio": 0.2, "clip_ratio_low": 3e-4, "clip_ratio_high": 4e-4}),
]


class Config(dict[str, Any]):
    """A stub of verl's config, whose settings are read both as keys and as attributes."""

    __getattr__ = dict.get


def load_functions(file: Path, **namespace: Any) -> SimpleNamespace:
    """Execute only the file's function definitions, since importing verl requires Ray."""
    functions = [node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.FunctionDef)]
    for function in functions:
        function.decorator_list = []
    namespace |= {"torch": torch, "np": numpy, "defaultdict": defaultdict}
    exec(compile(ast.Module([*functions], []), file, "exec", __future__.annotations.compiler_flag), namespace)
    return SimpleNamespace(**namespace)


def load_script(name: str) -> SimpleNamespace:
    return SimpleNamespace(**runpy.run_path(str(find_script(name)), run_name=name))


def create_random_batch(script: SimpleNamespace) -> Any:
    """Completions of unequal length, with enough sampler mismatch to truncate some importance weights."""
    completion_count = GROUP_COUNT * GROUP_SIZE
    mask = (torch.arange(MAX_TOKENS) < torch.randint(1, MAX_TOKENS + 1, (completion_count, 1))).float()
    old_logprobs = torch.rand(completion_count, MAX_TOKENS).square().clamp(min=1e-6).log()
    sampler_logprobs = (old_logprobs + 0.5 * torch.randn(completion_count, MAX_TOKENS)).clamp(max=0)
    group = torch.arange(completion_count) // GROUP_SIZE
    return script.Batch(1, group, mask, sampler_logprobs, torch.randn(completion_count, 1) * mask, mask, old_logprobs)


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def compare_loss(script: SimpleNamespace, args: Any, loss: Any, config: Config, drift: float) -> tuple[float, float]:
    """The differences in the loss and in its gradient, once each log-prob has moved by about `drift`."""
    batch = create_random_batch(script)
    batch.weights = script.loss_weights(batch.mask, args)
    logprobs = (batch.old_logprobs + drift * torch.randn_like(batch.mask)).clamp(max=0).requires_grad_()
    anchor = batch.old_logprobs
    weights = (batch.old_logprobs - batch.sampler_logprobs).exp().clamp(max=2)
    if "dppo" in loss.__name__:  # its ratio is relative to the sampler, as in verl's bypass mode
        anchor, weights = batch.sampler_logprobs, None
    actual, _ = script.compute_loss(logprobs, batch, args)
    expected, _ = loss(
        anchor, logprobs, batch.advantages, batch.mask, AGGREGATIONS[args.loss_aggregation], config, weights
    )
    gradients = [torch.autograd.grad(value, logprobs)[0] for value in (actual, expected)]
    return ((actual - expected).abs() / expected.abs().clamp(min=1)).item(), compute_relative_error(
        *gradients
    )  # a loss may be near 0


def compare_gdpo(script: SimpleNamespace, verl: SimpleNamespace) -> float:
    """Three rewards with random weights: one of 0 or 1, a rare one of 10, and a continuous one."""
    batch = create_random_batch(script)
    uniform = torch.rand(len(batch.mask), 3)
    rewards = torch.stack([uniform[:, 0].round(), 10.0 * (uniform[:, 1] < 0.1), uniform[:, 2]], 1)
    weights = torch.rand(3).tolist()
    actual = script.compute_advantages(rewards, batch, script.Args(reward_weights=tuple(weights)))
    columns = dict(zip("abc", rewards.T.numpy()))
    config = Config(gdpo_reward_keys=list(columns), gdpo_reward_weights=weights)
    tensors = {"prompts": batch.mask[:, :0], "attention_mask": batch.mask.long()}
    expected, _ = verl.compute_gdpo_outcome_advantage(
        0 * batch.mask, batch.mask, batch.group.numpy(), config=config, non_tensor_batch=columns, batch=tensors
    )
    return compute_relative_error(actual, expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="the directory that contains verl/")
    source = parser.parse_args().directory / "verl"
    helpers = load_functions(source / "utils" / "torch_functional.py")
    classes = {"ActorConfig": Config, "AlgoConfig": SimpleNamespace}
    verl = load_functions(source / "trainer" / "ppo" / "core_algos.py", verl_F=helpers, **classes)
    torch.manual_seed(0)

    for name, flags, verl_name, settings in LOSSES:
        script = load_script(name)
        loss = getattr(verl, f"compute_policy_loss_{verl_name}")
        config = Config(settings, global_batch_info={})
        differences = []
        for aggregation in AGGREGATIONS:
            args = script.Args(**{"loss_aggregation": aggregation, "max_new_tokens": MAX_TOKENS} | flags)
            drifts = torch.logspace(-4, 0.3, BATCH_COUNT).tolist()  # from inside GSPO's clip to beyond the dual clip
            differences += [compare_loss(script, args, loss, config, drift) for drift in drifts]
        values, gradients = torch.tensor(differences).amax(0).tolist()
        print(f"{name} against {verl_name}: loss {values:.1e}, gradient {gradients:.1e}")
    script = load_script("gdpo")
    print(f"gdpo: advantages {torch.tensor([compare_gdpo(script, verl) for _ in range(BATCH_COUNT)]).max():.1e}")


if __name__ == "__main__":
    main()
