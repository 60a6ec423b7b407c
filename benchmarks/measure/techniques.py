"""Enable the optimisations one at a time on one rollout, and compare each with the CPU's peak matmul FLOPS.

python -m benchmarks.measure.techniques --workload gsm8k
"""

import os
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import grpo
from benchmarks.measure.workloads import build_arguments
from plainrl.hardware import kernels
from plainrl.runs import RunDirectory
from utils import sampler as sampling
from utils.packing import pack_completions

ONEDNN_LABEL = "Matrix multiplications in oneDNN instead of MKL"


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def measure_matmul_flops(matmul: Callable[[torch.Tensor], Any]) -> float:
    """The FLOPS of a large matrix multiplication, from the fastest of ten repetitions."""
    matrix = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(time_call(partial(matmul, matrix))[1] for _ in range(10))


def print_row(label: str, seconds: float, operations: float, peak_flops: float) -> None:
    print(f"| {label} | {seconds:.1f} | {operations / seconds / peak_flops:.0%} |", flush=True)


def main(workload: str = "gsm8k", gsm8k: str | None = None) -> None:
    """Print a row for each technique. Only matrix multiplications with the weights count as operations.

    Args:
        workload: a name from workloads.py
        gsm8k: a local GSM8K file, instead of the hub's dataset
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # GPU kernels are asynchronous, so these timings would miss them
    accelerator = grpo.create_accelerator()
    with tempfile.TemporaryDirectory() as scratch_directory:
        flags = build_arguments(workload, Path(scratch_directory))
        if gsm8k:
            flags["dataset"] = (gsm8k,)
        args = grpo.Args(**flags, precision="float32", run_dir=f"{scratch_directory}/run")
        run = RunDirectory(args, Path(grpo.__file__))
        args = run.args
        tokenizer = grpo.load_tokenizer(args)
        prompts = grpo.load_prompts(args, tokenizer, run.data)[0].take(0, args.prompts_per_step)
    uses_onednn = kernels.is_mkl_slow()
    os.environ[kernels.MATMUL_BACKEND_ENV_VAR] = "mkl"  # oneDNN is the last technique
    model = grpo.load_model(args, trainable=True)
    head_parameters = model.lm_head.weight.numel()
    layer_parameters = sum(weight.numel() for weight in model.model.layers.parameters())
    flops_by_library = {"torch's default": measure_matmul_flops(lambda matrix: matrix @ matrix.T)}
    if kernels.has_onednn():
        flops_by_library["oneDNN"] = measure_matmul_flops(lambda matrix: kernels.create_onednn_linear(matrix)(matrix))
    print(", ".join(f"{library}: {peak_flops / 1e9:.0f} GFLOPS" for library, peak_flops in flops_by_library.items()))
    peak_flops = max(flops_by_library.values())
    print(f"| Technique | Seconds | Fraction of {peak_flops / 1e9:.0f} GFLOPS |\n|---|---|---|")

    model.set_attn_implementation("sdpa")
    inputs = tokenizer.pad({"input_ids": [p.ids for p in prompts]}, return_tensors="pt", padding_side="left")
    options = dict(do_sample=True, top_k=0, max_new_tokens=args.max_new_tokens, num_return_sequences=args.group_size)
    output, seconds = time_call(partial(model.generate, **inputs, **options))
    new_tokens = output[:, inputs["input_ids"].shape[1] :].numel()
    print_row(
        "Generate: transformers' `generate`",
        seconds,
        2 * (layer_parameters * output.numel() + head_parameters * new_tokens),
        peak_flops,
    )

    sampler = grpo.TorchSampler(model, grpo.build_stop_criteria(model, tokenizer, ()), 4096, args)
    for label, attention, preallocates_cache, packs_weights in [
        ("One row for each distinct prefix", "sdpa", False, False),
        ("No copy of the cache for each head", "grouped_sdpa", False, False),
        ("A preallocated KV cache", "grouped_sdpa", True, False),
        ("Packed weights", "grouped_sdpa", True, True),
    ]:
        model.set_attn_implementation(attention)
        packing = sampling.use_packed_weights if packs_weights else lambda *_: nullcontext()
        with (
            patch.object(sampling, "can_preallocate_cache", return_value=preallocates_cache),
            patch.object(sampling, "use_packed_weights", packing),
        ):
            completions, seconds = time_call(
                partial(grpo.sample, sampler, prompts, args.group_size, 1, random.Random(0))
            )
        new_tokens = sum(len(c.ids) for c in completions)
        print_row(
            label,
            seconds,
            2
            * (layer_parameters * sum(len(p.ids) for p in prompts) + (layer_parameters + head_parameters) * new_tokens),
            peak_flops,
        )

    policy = grpo.Policy(model, args)
    grpo.score(completions, grpo.Rewards(args.reward, (), prompts), tokenizer)
    rewards, batch = grpo.make_batch(completions, args)
    batch.advantages = grpo.compute_advantages(rewards, batch, args)
    all_indices = list(range(len(completions)))
    active_indices = grpo.select_active_indices(batch, args)
    stages = [
        ("Update: the unoptimised path", False, all_indices),
        ("One packed row, and the fused head", grpo.can_share_prefixes(model, args), all_indices),
    ]
    if active_indices != all_indices:
        stages.append((f"Only the {len(active_indices)} completions with an advantage", stages[-1][1], active_indices))
    if uses_onednn:
        stages.append((ONEDNN_LABEL, *stages[-1][1:]))
    for label, share_prefix, indices in stages:
        if label == ONEDNN_LABEL:
            os.environ[kernels.MATMUL_BACKEND_ENV_VAR] = "onednn"
            kernels.use_fast_kernels(model)
        args.share_prefix = share_prefix  # selects the fused head
        batcher = grpo.MicroBatcher(accelerator, args, share_prefix)
        _, seconds = time_call(partial(batcher.backward, policy, grpo.compute_loss, completions, indices, batch))
        tokens = sum(
            len(row.tokens)
            for rows in pack_completions(completions, indices, args.micro_batch_tokens, share_prefix)
            for row in rows
        )
        print_row(
            label,
            seconds,
            6 * (layer_parameters * tokens + head_parameters * batch.mask[indices].sum().item()),
            peak_flops,
        )


if __name__ == "__main__":
    import tyro

    tyro.cli(main)
