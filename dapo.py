"""DAPO: Decoupled Clip and Dynamic Sampling Policy Optimization (arXiv 2503.14476).

GRPO with four changes. Clip-higher raises the upper clip bound, so low-probability tokens can increase more.
Dynamic sampling replaces groups that are all correct or all incorrect, which have zero advantage. The loss is a
mean over tokens, so a token of a long completion has full weight. Completions near the length limit are penalised,
or masked if they are truncated.

The defaults suit a 135M model on a laptop. The paper has learning rate 1e-6 after 20 warmup steps, 512 groups of 16
in 16 minibatches and 20,480 new tokens; its code allows 10 sampling rounds. Its rewards are +-1 and ours 0 or 1, so
the penalty is halved. One addition: a truncated importance weight corrects the sampler's rounding.

Two later papers are available as flags, disabled by default. Difficulty filtering (arXiv 2504.03380) keeps only the
groups whose pass rate is within a range. Magistral (arXiv 2506.10910) averages the loss over each prompt, and
divides by one std for all groups. It computes that std over a minibatch, and this script over the rollout.

    python dapo.py
    python dapo.py --min-pass-rate 0.3 --max-pass-rate 0.7 --group-size 16
    python dapo.py --advantage-scale centred --loss-aggregation prompt --overlong-penalty 0.1
"""

import itertools
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import plainrl.preflight  # noqa: F401 - answers --help or a bad flag before the slow imports

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState
from accelerate.utils import gather_object, reduce, set_seed
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

from plainrl import InputError, log_message
from plainrl.data import Prompt
from plainrl.distributed import broadcast_sharded_weights, gather_full_tensor, is_sharded, run_on_main_process
from plainrl.hardware import compute_fused_logprobs, get_compute_dtype, prepare_libraries, use_fast_kernels
from plainrl.models import create_adapter_writer, create_vllm_engine, iterate_merged_weights
from plainrl.runs import RunDirectory, handle_cli_errors, resolve_sampler, training_context, validate_args
from utils import packing, precision
from utils.completions import (
    Completion,
    build_rollout_tensors,
    by_group,
    create_completion_groups,
    get_group_indices,
    split_groups,
)
from utils.dataset import compute_max_model_length, load_prompts
from utils.distributed import all_reduce_metrics, gather_tensor_parallel_requests, get_rank_slice
from utils.evaluation import report_evaluation
from utils.metrics import average_updates, can_skip_completions, compute_token_means, rollout_metrics, sum_over_tokens
from utils.models import get_lora_targets, get_model_source, has_linear_lm_head, is_decoder_layer
from utils.packing import TokenOutputs, can_share_prefixes
from utils.rewards import Rewards, score
from utils.sampler import CudaGraphSampler, GenerationOutput, GenerationRequest, Sampler, TorchSampler
from utils.tokenization import StopCriteria, build_stop_criteria, load_tokenizer


@dataclass
class Args:
    """Train a language model with DAPO."""

    # Task
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id or directory of a causal language model
    trust_remote_code: bool = False  # run the code that comes with the model
    dataset: tuple[str, ...] = ("arithmetic",)  # built-in tasks, files or hub ids (id:config:split)
    dataset_weights: tuple[float, ...] = ()  # each dataset's fraction of the prompts; by size if empty
    eval_dataset: tuple[str, ...] = ()  # what to evaluate on; a held-out part of --dataset if empty
    prompt_column: str | None = None  # the prompt's column, if it is not detected
    answer_column: str | None = None  # the answer's column, if it is not detected
    prompt_template: str | None = None  # builds the prompt from several columns, as in '{Body} {Question}'
    system_prompt: str | None = None  # a system message for every prompt
    chat_template: str | None = None  # a Jinja file that replaces the model's template, or none
    chat_template_kwargs: str = ""  # arguments for the chat template, as JSON
    reward: tuple[str, ...] = ()  # built-ins, file.py:function or models; the task's own, or math, if empty
    reward_weights: tuple[float, ...] = ()  # each reward's weight in the sum; all 1 if empty

    # Sampling
    steps: int = 20  # rollouts to train on; 0 only evaluates
    prompts_per_step: int = 6  # prompts in a rollout, over all processes
    group_size: int = 8  # completions for each prompt
    max_prompt_tokens: int = 1_000_000  # training drops longer prompts, and those beyond the context length
    max_new_tokens: int = 0  # longer completions are truncated; 0 is the task's own limit, or 512
    stop: tuple[str, ...] = ()  # strings that end a completion, such as '</answer>'
    temperature: float = 1.0  # for sampling, and for every log-prob
    seed: int = 1  # fixes the prompts' order and the samples

    # Algorithm
    advantage_scale: Literal["group", "batch", "centred", "none"] = "group"  # whose std divides the advantage
    loss_aggregation: Literal["sequence", "token", "prompt", "constant"] = "token"  # how losses are averaged
    clip_low: float = 0.2  # a token's probability ratio has the lower clip bound 1 - this
    clip_high: float = 0.28  # the upper clip bound is 1 + this; 0.2 disables clip-higher
    dynamic_sampling: bool = True  # replace groups whose completions all have the same first reward
    min_pass_rate: float | None = None  # also replace groups whose pass rate is at most this
    max_pass_rate: float | None = None  # also replace groups whose pass rate is at least this
    max_sampling_rounds: int = 3  # sampling rounds per step; after the last, it trains on a partial batch
    overlong_penalty: float = 0.5  # subtracted from the reward at the length limit; 0 disables the penalty
    overlong_fraction: float = 0.2  # the final fraction of --max-new-tokens, over which the penalty increases
    overlong_filter: bool = False  # exclude truncated completions from the loss
    kl_coef: float = 0.0  # weight of the KL to the starting model; 0 loads no reference
    entropy_coef: float = 0.0  # weight of a bonus for the entropy over the vocabulary

    # Optimiser
    learning_rate: float = 1e-5  # AdamW's learning rate; about 1e-6 suits long runs of larger models
    update_epochs: int = 1  # epochs over each rollout
    num_minibatches: int = 2  # optimiser steps in each epoch
    warmup_steps: int = 0  # steps of linear learning rate warmup
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"  # learning rate decay after the warmup
    weight_decay: float = 0.0  # AdamW's decoupled weight decay
    max_grad_norm: float = 1.0  # the gradient is clipped to this norm

    # Speed and memory
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto is bfloat16 where that is fast
    loss_scale: float = 4096.0  # the initial value of float16's dynamic loss scale
    sampler: Literal["auto", "torch", "vllm", "cuda-graph"] = "auto"  # auto is vLLM on a GPU, if it is installed
    vllm_memory_fraction: float = 0.4  # vLLM's fraction of GPU memory while it generates
    tensor_parallel_size: int = 1  # processes, and so GPUs, that share one vLLM engine
    vllm_kwargs: str = "{}"  # further options for vLLM's engine, as JSON
    micro_batch_tokens: int = 0  # tokens per micro-batch; affects memory, not the gradient. 0 is automatic
    share_prefix: bool = True  # off selects the unoptimised path, which has the same gradient
    lora_rank: int = 0  # train LoRA adapters of this rank; 0 trains every weight
    lora_alpha: float | None = None  # adapters are scaled by this over the rank; the rank by default
    lora_experts: bool = True  # also adapt the experts of a mixture-of-experts model
    gradient_checkpointing: bool = False  # recompute activations to save memory
    compile: bool = False  # compile each decoder layer and the output head with torch.compile

    # Evaluation and logging
    eval_every: int = 10  # steps between evaluations; 0 for none
    eval_prompts: int | None = None  # a maximum count; by default all of --eval-dataset, or 100 held out
    eval_samples: int = 0  # samples for each prompt, for pass@k and maj@k beside the greedy score
    eval_temperature: float | None = None  # of those samples; --temperature by default
    eval_top_p: float = 1.0  # top-p of those samples
    eval_top_k: int = 0  # top-k of those samples; 0 keeps every token
    eval_greedy: bool = True  # off skips the greedy completions, and eval/reward is then the samples' mean
    eval_max_new_tokens: int | None = None  # the evaluation's token limit; --max-new-tokens by default
    eval_prompt_template: str | None = None  # for evaluation prompts; --prompt-template by default, '' for none
    best_metric: str | None = None  # the evaluation metric that selects best/, such as pass@8; reward by default
    save_every: int = 10  # steps between checkpoints; 0 saves only the final model
    save_every_minutes: float = 0.0  # also save once this long has passed since the last save; 0 for never
    keep_checkpoints: int = 1  # how many of the latest checkpoints to keep, for `plainrl fork`; -1 keeps all
    keep_models: bool = False  # keep the model of every save
    log_samples: int = 4  # groups a step to keep in samples.jsonl, within a size cap; -1 keeps all, with no cap
    run_dir: str | None = None  # where the run is saved; a new directory in runs/ by default
    resume: bool = False  # continue from the checkpoint in --run-dir, if there is one
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "plainrl"  # the wandb project
    wandb_entity: str | None = None  # the wandb team
    exp_name: str = Path(__file__).stem  # the first part of the run's name

    def __post_init__(self) -> None:
        minimum = {"group_size": 2, "clip_low": 0, "clip_high": 0, "max_sampling_rounds": 1, "overlong_fraction": 1e-3}
        minimum |= {"overlong_penalty": 0, "min_pass_rate": 0, "max_pass_rate": 0}
        validate_args(self, minimum, maximum={"overlong_fraction": 1, "min_pass_rate": 1, "max_pass_rate": 1})
        if not any(
            is_pass_rate_in_range(correct_count / self.group_size, self) for correct_count in range(self.group_size + 1)
        ):
            raise InputError(
                "no pass rate of a group lies between --min-pass-rate and --max-pass-rate. Widen the range."
            )


# The algorithm ====================================================================================


@dataclass
class Batch:
    """N completions as tensors, [N, T] and padded on the right. Only `entropy` has a gradient."""

    step: int  # counted from 1
    group: Tensor  # [N]: each completion's group id
    mask: Tensor  # 1 on sampled tokens, the EOS included
    sampler_logprobs: Tensor  # as the sampler reported them
    advantages: Tensor
    weights: Tensor  # each token's weight in its minibatch's loss
    old_logprobs: Tensor | None = None  # under the weights that sampled; None while those are current
    ref_logprobs: Tensor = field(init=False, repr=False)  # under the starting model; only with --kl-coef
    entropy: Tensor = field(init=False, repr=False)  # over the vocabulary; only if `needs_entropy`

    def __getitem__(self, index: Tensor | slice) -> Batch:
        return packing.map_tensors(self, lambda tensor: tensor[index])


def is_pass_rate_in_range(pass_rate: float, args: Args) -> bool:
    is_too_hard = args.min_pass_rate is not None and pass_rate <= args.min_pass_rate
    is_too_easy = args.max_pass_rate is not None and pass_rate >= args.max_pass_rate
    return not (is_too_hard or is_too_easy)


def filter_groups(completions: list[Completion], args: Args) -> list[Completion]:
    """Filter on correctness, not the total reward: length penalties vary even within an all-incorrect group."""
    selected = []
    for group in split_groups(completions):
        task_scores = [c.score.task for c in group if not math.isnan(c.score.task)]
        pass_rate = sum(task_score >= 1 for task_score in task_scores) / max(1, len(task_scores))
        if (len(set(task_scores)) > 1 or not args.dynamic_sampling) and is_pass_rate_in_range(pass_rate, args):
            selected += group
    return selected


def compute_overlong_penalty(lengths: Tensor, args: Args) -> Tensor:
    """0 before the last --overlong-fraction of the token limit, then linear up to --overlong-penalty. [N] -> [N]"""
    buffer_length = args.overlong_fraction * args.max_new_tokens
    return args.overlong_penalty * ((lengths - (args.max_new_tokens - buffer_length)) / buffer_length).clamp(0, 1)


def compute_advantages(rewards: Tensor, batch: Batch, args: Args) -> Tensor:
    """A = (R - group mean) / (group std + 1e-6), the same for every token of a completion. [N] -> [N, T]"""
    groups = by_group(rewards.float(), batch.group)  # [prompts, G]
    advantages = groups - groups.mean(1, keepdim=True)
    if args.advantage_scale != "none":
        std = groups.std(1, keepdim=True) if args.advantage_scale == "group" else groups.std()
        if args.advantage_scale == "centred":  # the batch's std, after subtracting each group's mean
            std = advantages.std()
        advantages = advantages / (std + 1e-6)
    # Equal rewards must give exactly 0: dividing by a tiny std would magnify their mean's rounding error.
    has_variance = (groups != groups[:, :1]).any(1, keepdim=True)
    return (advantages * has_variance).view(-1, 1) * batch.mask


def compute_loss(logprobs: Tensor, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the loss, and per-token metrics. `logprobs`, [N, T], has the gradient."""
    old_logprobs = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
    ratio = (logprobs - old_logprobs).exp()
    unclipped = -batch.advantages * ratio
    clipped = -batch.advantages * ratio.clamp(1 - args.clip_low, 1 + args.clip_high)
    mismatch = old_logprobs - batch.sampler_logprobs  # sampler and trainer round differently
    losses = torch.maximum(unclipped, clipped) * mismatch.exp().clamp(max=2)  # truncated importance sampling
    metrics = {"clip_fraction": clipped > unclipped, "sampler_logprob_gap": mismatch.abs()}
    if args.kl_coef:
        log_ratio = (batch.ref_logprobs - logprobs).clamp(max=20)  # keeps exp, and its gradient, finite
        metrics["kl"] = log_ratio.exp() - 1 - log_ratio  # the k3 estimator
        losses = losses + args.kl_coef * metrics["kl"]
    if args.entropy_coef:
        losses = losses - args.entropy_coef * batch.entropy
    return (losses * batch.weights).sum(), metrics


def needs_entropy(args: Args) -> bool:
    """Whether `compute_loss` reads `batch.entropy`, which doubles the memory for logits."""
    return args.entropy_coef != 0


def loss_weights(mask: Tensor, groups: Tensor, args: Args) -> Tensor:
    """Each token's weight in a minibatch's loss. They are fixed before the split into micro-batches."""
    lengths = mask.sum(1, keepdim=True)  # [N, 1]
    count = (lengths > 0).sum()
    group_lengths = lengths.new_zeros(int(groups.max()) + 1, 1).index_add(0, groups, lengths)  # [prompts, 1]
    denominators = {
        "sequence": count * lengths,  # a mean over each completion, then over completions
        "token": lengths.sum(),  # one mean over all tokens
        "prompt": (group_lengths > 0).sum() * group_lengths[groups],  # over each group, then over groups
        "constant": count * args.max_new_tokens,  # as if every completion were of full length
    }
    return mask / denominators[args.loss_aggregation].clamp(min=1)


# Training =========================================================================================


@training_context()
def train(args: Args) -> Path:
    """Run the algorithm, and return the run's directory."""
    accelerator = create_accelerator()
    run = RunDirectory(args, Path(__file__))
    args = run.args  # a copy, which the loop may change

    # The task. Invalid input raises here, before any weights load.
    sampler_class = get_sampler_class(args)
    tokenizer = load_tokenizer(args)
    train_prompts, eval_prompts = load_prompts(args, tokenizer, run.data)
    all_prompts = [*train_prompts, *eval_prompts]
    rewards = Rewards(args.reward, args.reward_weights, all_prompts, args.precision)
    max_length = compute_max_model_length(all_prompts, args)

    # The networks, their optimiser and the sampler.
    set_seed(args.seed)
    model = load_model(args, trainable=True)
    policy = prepare_model(Policy(model, args), accelerator, args)
    reference = load_reference(policy, accelerator, args) if args.kl_coef else None
    param_groups = [{"params": [p for p in policy.parameters() if p.requires_grad], "peak_lr": args.learning_rate}]
    optimizer = torch.optim.AdamW(param_groups, weight_decay=args.weight_decay, fused=True)
    batcher = MicroBatcher(accelerator, args, can_share_prefixes(model, args))
    sampler = sampler_class(model, build_stop_criteria(model, tokenizer, args.stop), max_length, args)
    optimizer.register_step_post_hook(lambda *_: sampler.invalidate_weights())

    # A resume restores the number of completed steps, and the position in the stream of prompts.
    steps_done, position = run.start(model, tokenizer, optimizer, sampler=sampler_class.__name__)
    evaluate_if_due(steps_done, run, sampler, eval_prompts, rewards, tokenizer)
    for step in run.iterate_steps(steps_done):
        rng = random.Random(f"{args.seed} {step}")  # the same in every process, and after a resume
        set_seed(rng.getrandbits(31), device_specific=True)  # for rewards that draw random numbers
        rewards.set_progress(step - 1, args.steps)

        # 1. Sample a group of completions for each prompt, and score them.
        sampled: list[Completion] = []
        target_count = args.prompts_per_step * args.group_size
        for _ in range(args.max_sampling_rounds):  # until enough groups pass the filter
            prompts = train_prompts.take(position, args.prompts_per_step)
            position += len(prompts)
            completions = sample(sampler, prompts, args.group_size, args.temperature, rng)
            run.record_time("generate")
            score(completions, rewards, tokenizer)
            run.record_time("score")
            sampled += completions
            completions = filter_groups(sampled, args)[:target_count]
            if len(completions) == target_count:
                break
        else:
            run.alerts.log_once("note: --max-sampling-rounds did not fill a batch. Such steps use fewer groups.")
        metrics = rollout_metrics(sampled)  # before the filter, which would bias the reward metrics
        metrics["sampling_rounds"] = len(sampled) // target_count
        metrics["kept_groups"] = len(completions) // args.group_size
        completions = completions or sampled[: args.group_size]  # if no group passes, log one but mask it
        sampler.sleep()
        run.record_time("score")

        # 2. Turn the scores into advantages.
        scores, batch = make_batch(completions, args, step)
        scores -= compute_overlong_penalty(batch.mask.sum(1), args)
        for i, c in enumerate(completions):  # a masked completion still counts in its group's mean and std
            if not metrics["kept_groups"] or (args.overlong_filter and c.truncated):
                batch.mask[i] = 0
        if args.kl_coef:
            with disable_adapters(model, args):
                batch.ref_logprobs = batcher.infer(reference, completions)
        batch.advantages = compute_advantages(scores, batch, args)

        # 3. Take one optimiser step for each minibatch. Completions that have no gradient are skipped.
        schedule = list(iterate_minibatches(completions, set(select_active_indices(batch, args)), rng, args))
        if len(schedule) > 1 and batch.old_logprobs is None:  # the first update will change the weights
            indices = sorted({i for _, active_indices in schedule for i in active_indices})
            batch.old_logprobs = batcher.infer(policy, completions, indices)
        updates = []
        for minibatch, active_indices in schedule:
            batch.weights[minibatch] = loss_weights(batch.mask[minibatch], batch.group[minibatch], args)
            update = batcher.backward(policy, compute_loss, completions, active_indices, batch, minibatch)
            if not metrics["kept_groups"]:
                optimizer.zero_grad()  # AdamW skips parameters without a gradient, so momentum has no effect
            update["grad_norm"] = optimizer_step(optimizer, update, step, args)
            updates.append(update)
        run.record_time("update")

        # 4. Log, save and evaluate. The save comes first, so that a failed evaluation costs no training.
        metrics |= average_updates(updates)
        metrics["zero_advantage_fraction"] = 1 - batch.advantages.any(1).float().mean().item()
        mean_advantages = batch.advantages.sum(1) / batch.mask.sum(1).clamp(min=1)
        run.log(step, metrics, completions, mean_advantages.tolist(), batch.advantages)
        run.save_if_due(step, position)
        evaluate_if_due(step, run, sampler, eval_prompts, rewards, tokenizer)

    return run.finish()


# From here on, every script has the same text. First, the optimiser's steps =======================


def iterate_minibatches(
    completions: list[Completion], active_indices: set[int], rng: random.Random, args: Args
) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the indices of each optimiser step's completions, and the active ones. Groups are shuffled as units."""
    groups = get_group_indices(completions)
    for _ in range(args.update_epochs):
        order = torch.tensor([i for group in rng.sample(groups, len(groups)) for i in group])
        for minibatch in map(Tensor.tolist, order.tensor_split(min(args.num_minibatches, len(order)))):
            # Keep one index so that optimizer.step() still runs: AdamW's momentum acts even when the gradient is 0.
            yield minibatch, [i for i in minibatch if i in active_indices] or minibatch[:1]


def optimizer_step(optimizer: torch.optim.Optimizer, update: dict[str, float], step: int, args: Args) -> float:
    """Return the policy's gradient norm before clipping, or NaN if a non-finite update was skipped."""
    warmup = min(1, step / max(1, args.warmup_steps))
    progress = max(0, step - 1 - args.warmup_steps) / max(1, args.steps - args.warmup_steps)
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    norms = []
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * warmup * decay[args.lr_schedule]
        precision.unscale_gradients(group["params"], args)
        norm = nn.utils.clip_grad_norm_(group["params"], args.max_grad_norm)
        norms.append(gather_full_tensor(norm).item())
    is_finite = math.isfinite(sum(update.values()) + sum(norms))
    if is_finite:
        optimizer.step()
    else:
        log_message(f"WARNING: step {step} skips an update that is not finite.")
    precision.update_loss_scale(is_finite, args)
    optimizer.zero_grad()
    return norms[0] if is_finite else math.nan


# Generation =======================================================================================


def sample(sampler: Sampler, prompts: list[Prompt], n: int, temperature: float, rng: random.Random) -> list[Completion]:
    """Generate n completions for each prompt. Each group is contiguous in the result."""
    completions = create_completion_groups(prompts, n, sampler.args.max_new_tokens, rng)
    return generate_completions(sampler, completions, temperature)


def generate_completions(
    sampler: Sampler, completions: list[Completion], temperature: float, top_p: float = 1, top_k: int = 0
) -> list[Completion]:
    """Extend each completion in place. Each request has its own seed, so the output does not depend on the rank."""
    create = partial(GenerationRequest, temperature=temperature, top_p=top_p, top_k=top_k)
    requests = [create(c.prompt.ids + c.ids, c.seed, c.get_remaining_tokens(sampler.max_length)) for c in completions]
    outputs = gather_object(sampler.generate(get_rank_slice(requests)))
    for completion, (ids, logprobs) in zip(completions, outputs):
        completion.append_sampled_tokens(ids, logprobs, sampler.stops.get_finish_reason(ids))
    return completions


def make_batch(completions: list[Completion], args: Args, step: int = 1) -> tuple[Tensor, Batch]:
    """Return the rewards, [N], and a batch with zero advantages. Every process holds the entire rollout."""
    rewards, group, mask, logprobs = build_rollout_tensors(completions)
    return rewards, Batch(step, group, mask, logprobs, advantages=torch.zeros_like(mask), weights=mask / mask.sum())


def evaluate_if_due(
    step: int, run: RunDirectory[Args], sampler: Sampler, prompts: list[Prompt], rewards: Rewards, tokenizer: Any
) -> None:
    if prompts and run.needs_evaluation(step):
        greedy, sampled = evaluate(step, sampler, prompts, rewards, tokenizer, run.args)
        run.log_evaluation(step, report_evaluation(step, greedy, sampled), greedy, sampled)


def evaluate(
    step: int, sampler: Sampler, prompts: list[Prompt], rewards: Rewards, tokenizer: Any, args: Args
) -> tuple[list[Completion], list[Completion]]:
    """Score one greedy completion of each prompt, and --eval-samples sampled ones for pass@k."""
    set_seed(args.seed)
    rewards.set_progress(step, args.steps)
    rng = random.Random(args.seed)
    max_tokens = args.eval_max_new_tokens or args.max_new_tokens
    greedy, sampled = (create_completion_groups(prompts, n, max_tokens, rng) for n in (1, args.eval_samples))
    greedy = generate_completions(sampler, greedy if args.eval_greedy else [], 0.0)
    generate_completions(sampler, sampled, args.eval_temperature or args.temperature, args.eval_top_p, args.eval_top_k)
    score(greedy + sampled, rewards, tokenizer)
    return greedy, sampled


def get_sampler_class(args: Args) -> Any:
    return {"torch": TorchSampler, "vllm": VllmSampler, "cuda-graph": CudaGraphSampler}[resolve_sampler(args)]


class VllmSampler:
    """A vLLM engine in this process. It sleeps to free GPU memory, and loads the current weights when it wakes up."""

    def __init__(self, model: Any, stops: StopCriteria, max_length: int, args: Args) -> None:
        import vllm

        self.model = model
        self.stops = stops
        self.max_length = max_length
        self.args = args
        has_gpu = torch.cuda.is_available()
        self.create_params = partial(vllm.SamplingParams, logprobs=0, ignore_eos=True, skip_special_tokens=False)
        engine_count = PartialState().num_processes // args.tensor_parallel_size
        options: dict[str, Any] = dict(
            dtype=str(get_compute_dtype(args.precision)).removeprefix("torch."),
            max_num_seqs=256 if args.prompts_per_step * args.group_size <= 256 * engine_count else 512,
            logprobs_mode="processed_logprobs",  # after temperature, like the trainer's
            hf_overrides={"head_dtype": "float32"},  # float32 logits, like the trainer's
            weight_transfer_config={"backend": "inproc"},
            language_model_only=True,
            distributed_executor_backend="external_launcher" if PartialState().num_processes > 1 else "uni",
            tensor_parallel_size=args.tensor_parallel_size,
            enable_lora=args.lora_rank > 0,  # merging an adapter into 16-bit weights would round it away
            max_lora_rank=max(8, 2 ** (args.lora_rank - 1).bit_length()),
            gpu_memory_utilization=args.vllm_memory_fraction,
            kv_cache_memory_bytes=None if has_gpu else 2**30,
            enable_sleep_mode=has_gpu,
            enforce_eager=not has_gpu,
            use_tqdm_on_load=False,
        )
        self.engine, options = create_vllm_engine(get_model_source(args), max_length, options, args.vllm_kwargs)
        self.adapter_directory = TemporaryDirectory() if options["enable_lora"] else None
        self.adapter: Any = None
        self.has_sleep_mode = options["enable_sleep_mode"]
        self.is_asleep = False
        self.is_stale = True
        self.sleep()

    def iterate_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield one layer at a time, in the checkpoint's format: transformers renames or fuses weights on loading."""
        from transformers.core_model_loading import revert_weight_conversion

        def get_layer_index(named_weight: tuple[str, Tensor]) -> list[str]:
            return re.findall(r"\d+", named_weight[0])[:1]

        for _, layer in itertools.groupby(iterate_merged_weights(self.model), get_layer_index):
            yield from revert_weight_conversion(self.model, dict(layer)).items()

    def invalidate_weights(self) -> None:
        self.is_stale = True

    def sleep(self) -> None:
        if self.has_sleep_mode and not self.is_asleep:
            self.engine.sleep(level=1 if self.adapter_directory else 2)  # 1 offloads the weights; 2 discards them
            self.is_asleep = self.is_stale = True

    def wake_up(self) -> None:
        from vllm.lora.request import LoRARequest

        if self.is_asleep:
            torch.cuda.empty_cache()
            self.engine.wake_up()
        if self.adapter_directory:
            create_adapter_writer(self.model)(Path(self.adapter_directory.name))
            version = self.adapter.lora_int_id + 1 if self.adapter else 1  # vLLM loads each id only once
            self.adapter = LoRARequest(f"version-{version}", version, self.adapter_directory.name)
        else:
            self.engine.start_weight_update()
            self.engine.update_weights({"update_info": {"weights": self.iterate_weights()}})
            self.engine.finish_weight_update()
        self.engine.reset_prefix_cache()  # its keys and values are from the old weights
        self.is_asleep = self.is_stale = False

    def generate(self, requests: list[GenerationRequest]) -> list[GenerationOutput]:
        if self.is_stale:
            self.wake_up()
        requests, local_slice = gather_tensor_parallel_requests(requests, self.args.tensor_parallel_size)
        stops = dict(stop_token_ids=self.stops.ids, stop=list(self.stops.strings), detokenize=bool(self.stops.strings))
        params = [self.create_params(**request.get_sampling_params(), **stops) for request in requests]
        prompts: list[Any] = [{"prompt_token_ids": request.ids} for request in requests]
        results = self.engine.generate(prompts, params, lora_request=self.adapter, use_tqdm=False)[local_slice]
        outputs: list[Any] = [result.outputs[0] for result in results]
        RunDirectory.record_generated_tokens(sum(len(output.token_ids) for output in outputs))
        logprobs = [[top[token].logprob for token, top in zip(output.token_ids, output.logprobs)] for output in outputs]
        return [(list(output.token_ids), values) for output, values in zip(outputs, logprobs)]


# Log-probabilities ================================================================================


class Policy(nn.Module):
    """Compute the log-probs of sampled tokens. DDP and FSDP hook `forward`, so the head must run inside it."""

    def __init__(self, model: Any, args: Args) -> None:
        super().__init__()
        self.model = model
        self.args = args
        # The number of tokens whose logits exist at once. A GPU has less memory, and recomputes them cheaply.
        self.chunk_size = args.micro_batch_tokens // (2 if torch.cuda.is_available() else 1) + 1
        self.has_linear_head = run_on_main_process(lambda: has_linear_lm_head(model))

    def forward(self, inputs: Any, logit_indices: Tensor, targets: Tensor, with_entropy: bool = False) -> TokenOutputs:
        network = self.model.base_model if self.has_linear_head else self.model
        states = network(**inputs)[0].flatten(0, 1).index_select(0, logit_indices)  # [targets, hidden]
        head = partial(self.compute_token_logprobs, with_entropy=with_entropy)
        *earlier, last = zip(states.split(self.chunk_size), targets.split(self.chunk_size))
        # Only one chunk's logits exist at a time: backward starts with the last chunk, and recomputes the others.
        values, entropy = zip(*[checkpoint(head, *chunk, use_reentrant=False) for chunk in earlier], head(*last))
        return TokenOutputs(torch.cat(values), torch.cat(entropy) if with_entropy else None)

    def compute_token_logprobs(self, states: Tensor, targets: Tensor, with_entropy: bool) -> TokenOutputs:
        head = self.model.get_output_embeddings()
        if self.has_linear_head and self.args.share_prefix:  # a faster form of the lines below; delete it to edit them
            options = (self.args.temperature, with_entropy, self.args.compile)
            return TokenOutputs(*compute_fused_logprobs(states, head, targets, *options))
        logits = precision.compute_float32_logits(states, head) if self.has_linear_head else states.float()
        logits = logits if self.args.temperature == 1 else logits / self.args.temperature
        logprobs = -nn.functional.cross_entropy(logits, targets, reduction="none")
        entropy = Categorical(logits=logits, validate_args=False).entropy() if with_entropy else None
        return TokenOutputs(logprobs, entropy)


@dataclass
class MicroBatcher:
    """Run a network on selected completions of a rollout, in micro-batches that are distributed over the processes."""

    accelerator: Accelerator
    args: Args
    share_prefix: bool  # pack each micro-batch into one row; otherwise the rows are padded

    def iterate_micro_batches(
        self, network: nn.Module, completions: list[Completion], indices: list[int], with_entropy: bool
    ) -> Iterator[tuple[Tensor, TokenOutputs, float]]:
        """Yield each micro-batch's completion indices, [n], its outputs, [n, T], and its weight."""
        rank = self.accelerator.process_index
        world_size = self.accelerator.num_processes
        forward = partial(network, with_entropy=True) if with_entropy else network
        max_length = max(len(c.ids) for c in completions)
        micro_batches = packing.pack_completions(completions, indices, self.args.micro_batch_tokens, self.share_prefix)
        for start in range(0, len(micro_batches), world_size):
            # All ranks must run the same number of forward passes, so a rank may repeat the last one with weight 0.
            rows = micro_batches[min(start + rank, len(micro_batches) - 1)]
            weight = float(start + rank < len(micro_batches))
            # DDP averages the gradient once, in the last micro-batch. FSDP must do so in each, to keep it sharded.
            should_sync = start + world_size >= len(micro_batches) or is_sharded()
            with nullcontext() if should_sync else self.accelerator.no_sync(network):
                with precision.autocast(self.accelerator.device, self.args.precision):
                    outputs = packing.forward_packed(forward, rows, completions, max_length)
                yield packing.get_completion_indices(rows), outputs, weight

    @torch.no_grad()
    def infer(
        self, network: Any, completions: list[Completion], indices: list[int] | None = None, with_entropy: bool = False
    ) -> Tensor:
        """Each token's output, [N, T], or [N, T, 2] with the entropy. Completions outside `indices` get zeros."""
        indices = list(range(len(completions))) if indices is None else indices
        shape = (len(completions), max(len(c.ids) for c in completions))
        result = torch.zeros((*shape, 2) if with_entropy else shape, device=self.accelerator.device)
        for index, (values, entropy), weight in self.iterate_micro_batches(network, completions, indices, with_entropy):
            result[index] = weight * (values if entropy is None else torch.stack([values, entropy], 2))
        return reduce(result, "sum")

    def backward(
        self,
        network: nn.Module,
        loss_function: Callable[[Tensor, Batch, Args], tuple[Tensor, dict[str, Tensor]]],
        completions: list[Completion],
        indices: list[int],  # the completions to compute
        batch: Batch,
        minibatch: list[int] | None = None,  # `indices` and the skipped completions
    ) -> dict[str, float]:
        """Accumulate one minibatch's gradient. Return its loss, and each metric's mean over tokens."""
        scale = self.accelerator.num_processes * precision.get_loss_scale(
            self.args
        )  # DDP and FSDP average instead of summing
        with_entropy = loss_function is compute_loss and needs_entropy(self.args)
        sums: dict[str, Any] = defaultdict(float)
        for index, outputs, weight in self.iterate_micro_batches(network, completions, indices, with_entropy):
            micro_batch = batch[index]
            if outputs.entropy is not None:
                micro_batch.entropy = outputs.entropy
            loss, metrics = loss_function(outputs.values, micro_batch, self.args)
            (loss * weight * scale).backward()
            for name, per_token in metrics.items():
                sums[name] += sum_over_tokens(name, per_token, micro_batch.mask) * weight
            sums["loss"] += loss.detach() * weight
        return compute_token_means(all_reduce_metrics(sums), batch, indices, minibatch or indices)


def select_active_indices(batch: Batch, args: Args, factors: tuple[str, ...] = ("advantages",)) -> list[int]:
    """Exclude the completions with zero advantage, if every term of the loss is provably a multiple of it."""
    is_active = torch.stack([getattr(batch, name).any(1) for name in factors]).any(0)
    if args.share_prefix and not is_active.all() and can_skip_completions(compute_loss, batch, factors, args):
        return is_active.nonzero().flatten().tolist()
    return list(range(len(is_active)))


# Models ===========================================================================================


def create_accelerator() -> Accelerator:
    prepare_libraries()
    group_kwargs = InitProcessGroupKwargs(backend=None, timeout=timedelta(hours=3))  # for a slow save or judge
    return Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no", kwargs_handlers=[group_kwargs])


def load_model(args: Args, trainable: bool) -> Any:
    """Trained weights are float32, since bfloat16 rounds small updates away. Eval mode disables dropout."""
    is_frozen = not trainable or args.lora_rank > 0
    model = get_model_source(args).load_model(
        dtype=get_compute_dtype(args.precision) if is_frozen else torch.float32,
        device_map="meta" if is_sharded() and not PartialState().is_main_process else None,  # only rank 0 has values
        use_kernels=False,  # in eval mode, the hub's kernels would be those without a backward pass
    )
    model.requires_grad_(not is_frozen)
    precision.dither_weights(model, args.precision)
    use_fast_kernels(model, args.compile)
    if trainable and args.lora_rank:
        import peft

        alpha: Any = args.lora_alpha or args.lora_rank
        lora = peft.LoraConfig(r=args.lora_rank, lora_alpha=alpha, **get_lora_targets(model, args.lora_experts))
        peft.get_peft_model(model, lora)  # adds the adapters to `model` in place
    if args.gradient_checkpointing:
        for layer in filter(is_decoder_layer, model.modules()):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model.eval()


def prepare_model(network: Any, accelerator: Accelerator, args: Args) -> nn.Module:
    """Move a network to the device: a replica in each process under DDP, or a shard under FSDP."""
    if is_sharded():
        mp_policy = MixedPrecisionPolicy(param_dtype=get_compute_dtype(args.precision), reduce_dtype=torch.float32)
        with broadcast_sharded_weights(network):
            for module in [*filter(is_decoder_layer, network.modules()), network]:
                fully_shard(module, mp_policy=mp_policy, reshard_after_forward=True)
        return network
    if not any(p.requires_grad for p in network.parameters()):
        return network.to(accelerator.device)
    # Text never passes through a vision encoder, so DDP must not wait for its gradient.
    has_encoder = any(child.config.sub_configs for child in network.children() if hasattr(child, "config"))
    accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=has_encoder)
    return accelerator.prepare(network)


def load_reference(policy: nn.Module, accelerator: Accelerator, args: Args) -> nn.Module:
    """A frozen copy of the starting model. Under LoRA it is the policy, with its adapters disabled."""
    if args.lora_rank:
        return policy
    reference = Policy(load_model(args, trainable=False), args)
    # The policy's residual stream is float32. With a 16-bit one here, the KL would not start at 0.
    reference.model.get_input_embeddings().register_forward_hook(lambda _, ids, embeddings: embeddings.float())
    return prepare_model(reference, accelerator, args)


def disable_adapters(model: Any, args: Args) -> Any:
    if not args.lora_rank:
        return nullcontext()
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(model, 0.0)


if __name__ == "__main__":
    import tyro

    with handle_cli_errors():
        train(tyro.cli(Args))
