"""A rule chooses when to imitate: ReLIFT (arXiv 2506.07527) and SASR (arXiv 2505.13026).

RL sharpens what a model can sometimes do, and imitation teaches what it can't. Where chord.py mixes the two
losses, these take whole steps of one or the other.

    ReLIFT   Collects the prompts whose whole group was wrong. Once there are enough, it imitates their
             demonstrations after the RL update, with a second optimiser.
    SASR     Imitates for the first steps. Later it imitates with the chance g / (g + g0), where g is the
             gradient's norm at the latest imitation, and g0 that at the last of those first steps.

ReLIFT waits for 128 prompts. SASR's first steps and its gamma of 1 are our choices. `alternate` is its
control, which imitates at every second step. A step of imitation samples nothing, and logs no reward.

    python -m variants.relift
    python -m variants.relift --method sasr --advantage-scale group --entropy-coef 0
"""

from __future__ import annotations

import copy
import inspect
import itertools
import math
import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch
import transformers
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState
from accelerate.utils import gather_object, reduce, set_seed
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from utils.data import Prompt, ends_with_string, load_prompts, load_tokenizer, stop_tokens
from utils.data.demonstrations import demonstrations_of
from utils.data.groups import check_groups
from utils.data.packing import length_mask, pack, pad, run_rows
from utils.errors import InputError, notify
from utils.rewards import Rewards, Score
from utils.rewards.metrics import report_evaluation, rollout_metrics
from utils.rewards.scores import fill_unscored
from utils.rewards.scoring import score
from utils.runs.devices import autocast, compute_dtype, explain_memory_errors, my_share, uses_vllm
from utils.runs.exits import exit_cleanly
from utils.runs.flags import MAY_CHANGE, check_bounds, vllm_options
from utils.runs.folder import RunFolder
from utils.runs.loading import check_length, from_hub
from utils.runs.model_files import write_model


@dataclass
class Args:
    """Train a language model with ReLIFT or SASR."""

    # Task
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id or folder of a causal language model
    trust_remote_code: bool = False  # run the code that comes with the model
    dataset: tuple[str, ...] = ("arithmetic",)  # built-in tasks, files or hub ids (id:config:split)
    dataset_weights: tuple[float, ...] = ()  # each set's share of the prompts; by size if empty
    eval_dataset: tuple[str, ...] = ()  # what to evaluate on; a held-out part of --dataset if empty
    prompt_column: str | None = None  # the prompt's column, where its name is unusual
    answer_column: str | None = None  # the answer's column, where its name is unusual
    prompt_template: str | None = None  # makes the prompt from several columns, as in '{Body} {Question}'
    system_prompt: str | None = None  # an instruction put before every prompt
    chat_template: str | None = None  # a Jinja file to use in place of the model's template, or none
    chat_template_kwargs: str = "{}"  # switches for the chat template, as JSON
    reward: tuple[str, ...] = ()  # built-ins, file.py:function or models; the task's own, or math, if empty
    reward_weights: tuple[float, ...] = ()  # each reward's weight in the sum; all 1 if empty

    # Sampling
    steps: int = 30  # rollouts to train on; 0 only evaluates
    prompts_per_step: int = 6  # prompts in a rollout, over all processes
    group_size: int = 8  # completions for each prompt
    max_prompt_tokens: int = 512  # longer prompts are dropped
    max_new_tokens: int = 20  # longer completions are cut off
    stop: tuple[str, ...] = ()  # strings that end a completion, such as '</answer>'
    temperature: float = 1.0  # for sampling, and for every log-prob
    seed: int = 1  # fixes the prompts' order and the samples

    # Algorithm
    advantage_scale: Literal["group", "batch", "none"] = "none"  # whose std divides the advantage
    loss_aggregation: Literal["sequence", "token", "constant"] = "token"  # how token losses are averaged
    clip: float = 0.2  # a token's probability ratio is clipped to 1 +- this
    expert_dataset: tuple[str, ...] = ()  # prompts with demonstrations; --dataset if empty
    expert_column: str | None = None  # the demonstration's column, where its name is unusual
    experts_per_update: int = 12  # demonstrations in each optimiser step
    method: Literal["relift", "sasr", "alternate"] = "relift"  # the rule that chooses when to imitate
    imitation_steps: int = 3  # SASR: the first steps, which all imitate; with 0 it never does
    gamma: float = 1.0  # SASR: multiplies g0, so a larger one imitates less
    kl_coef: float = 0.0  # weight of the KL to the starting model; 0 loads no reference
    entropy_coef: float = 0.001  # weight of a bonus for the entropy over the whole vocabulary

    # Optimiser
    learning_rate: float = 1e-5  # AdamW's rate; about 1e-6 suits long runs of larger models
    update_epochs: int = 1  # passes over each rollout
    num_minibatches: int = 1  # optimiser steps in each pass
    warmup_steps: int = 0  # steps over which the rate rises linearly
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"  # how the rate then falls toward 0
    weight_decay: float = 0.0  # AdamW's decoupled weight decay
    max_grad_norm: float = 1.0  # the gradient is clipped to this norm

    # Speed and memory
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto is bfloat16 on a GPU that has it
    sampler: Literal["auto", "torch", "vllm"] = "auto"  # auto is vLLM if it is installed and there is a GPU
    vllm_memory_fraction: float = 0.4  # vLLM's share of a GPU while it generates
    vllm_kwargs: str = "{}"  # further options for vLLM's engine, as JSON
    micro_batch_tokens: int = 1024  # tokens in a pass; sets memory, never the gradient. Try 8192 on a GPU
    share_prefix: bool = True  # off gives the plain path: the same gradient, with nothing shared or skipped
    lora_rank: int = 0  # train LoRA adapters of this rank; 0 trains every weight
    lora_alpha: float | None = None  # adapters are scaled by this over the rank; the rank by default
    gradient_checkpointing: bool = False  # recompute activations to save memory

    # Evaluation and records
    eval_every: int = 10  # steps between evaluations; 0 for none
    eval_prompts: int = 100  # the most prompts to evaluate on
    eval_samples: int = 0  # samples for each prompt, for pass@k beside the greedy score
    save_every: int = 10  # steps between checkpoints; 0 saves only the final model
    keep_models: bool = False  # keep the model of every save
    log_samples: int = 1  # groups a step to keep in samples.jsonl; -1 keeps all
    run_dir: str | None = None  # where the run is saved; a new folder in runs/ by default
    resume: bool = False  # go on from the checkpoint in --run-dir, if there is one
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "plainrl"  # the wandb project
    wandb_entity: str | None = None  # the wandb team
    exp_name: str = Path(__file__).stem  # the first part of the run's name

    def __post_init__(self) -> None:
        least = {"group_size": 2, "clip": 0, "experts_per_update": 1, "imitation_steps": 0, "gamma": 1e-6}
        check_bounds(self, least)


# The algorithm ====================================================================================


@dataclass
class Batch:
    """N completions as tensors, each [N, T] and padded on the right. Only `entropy` has a gradient."""

    mask: Tensor  # 1 on sampled tokens, the EOS included
    sampler_logprobs: Tensor  # as the sampler reported them
    ref_logprobs: Tensor  # under the starting model; zeros if there is no KL term
    advantages: Tensor
    weights: Tensor  # each token's share of its minibatch's loss
    old_logprobs: Tensor | None = None  # under the weights that sampled; None while those are current
    entropy: Tensor = field(init=False, repr=False)  # of the whole vocabulary; computed if the loss reads it

    def __getitem__(self, index: Tensor | slice) -> Batch:
        return Batch(**{name: tensor[index] for name, tensor in vars(self).items() if tensor is not None})


def compute_advantages(rewards: Tensor, batch: Batch, args: Args) -> Tensor:
    """A = (R - group mean) / (group std + 1e-6), the same for every token of a completion. [N] -> [N, T]"""
    groups = rewards.float().view(-1, args.group_size)  # [prompts, G]
    advantages = groups - groups.mean(1, keepdim=True)
    if args.advantage_scale != "none":
        std = groups.std(1, keepdim=True) if args.advantage_scale == "group" else groups.std()
        advantages = advantages / (std + 1e-6)
    # Equal rewards must give exactly 0: dividing by a tiny std would magnify their mean's rounding error.
    varies = (groups != groups[:, :1]).any(1, keepdim=True)
    return (advantages * varies).view(-1, 1) * batch.mask


def compute_loss(logprobs: Tensor, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the loss, and per-token metrics. `logprobs`, [N, T], has the gradient."""
    old_logprobs = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
    ratio = (logprobs - old_logprobs).exp()
    unclipped = -batch.advantages * ratio
    clipped = -batch.advantages * ratio.clamp(1 - args.clip, 1 + args.clip)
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


def compute_expert_loss(logprobs: Tensor, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The negative log-likelihood of the expert's tokens, [N, T]."""
    losses = -logprobs
    if args.entropy_coef:
        losses = losses - args.entropy_coef * batch.entropy
    return (losses * batch.weights).sum(), {"expert_nll": -logprobs}


def imitation_chance(step: int, norms: list[float], args: Args) -> float:
    """The chance that a step imitates in place of RL. `norms` are those of the imitation steps so far."""
    if args.method == "relift" or not args.imitation_steps:
        return 0.0
    if step <= args.imitation_steps:
        return 1.0
    if args.method == "alternate":
        return float((step - args.imitation_steps) % 2 == 0)
    return norms[-1] / (norms[-1] + args.gamma * norms[args.imitation_steps - 1] + 1e-12)


def unsolved_prompts(completions: list[Completion], args: Args) -> list[tuple[int, ...]]:
    groups = [completions[i : i + args.group_size] for i in range(0, len(completions), args.group_size)]
    return [tuple(group[0].prompt.ids) for group in groups if all(c.score.task < 1 for c in group)]


def loss_weights(mask: Tensor, args: Args) -> Tensor:
    """Each token's share of a whole minibatch's loss, so that cutting it up cannot change the gradient."""
    lengths = mask.sum(1, keepdim=True)  # [N, 1]
    count = (lengths > 0).sum()
    denominators = {
        "sequence": count * lengths,  # a mean over each completion, then over completions
        "token": lengths.sum(),  # one mean over all tokens
        "constant": count * args.max_new_tokens,  # as if every completion were of full length
    }
    return mask / denominators[args.loss_aggregation].clamp(min=1)


# Training =========================================================================================


@explain_memory_errors()
def train(args: Args) -> Path:
    """Runs the whole algorithm and returns the run's folder."""
    accelerator = start_processes()

    # The task. Bad input is refused here, before any weights load.
    run = Run(args)
    sampler_class = choose_sampler(args, accelerator)
    tokenizer = load_tokenizer(args)
    train_prompts, eval_prompts = load_prompts(args, tokenizer)
    all_prompts = [*train_prompts, *eval_prompts]
    rewards = Rewards(args.reward, args.reward_weights, all_prompts, str(accelerator.device))
    max_length = max(len(prompt.ids) for prompt in all_prompts) + args.max_new_tokens
    check_length(max_length, args)
    answers = demonstrations_of(train_prompts, eval_prompts, args, tokenizer)  # by the prompt's tokens

    # The networks, their optimiser and the sampler.
    set_seed(args.seed)
    model = load_model(args, trainable=True)
    policy = distribute(Policy(model, args), accelerator, args)
    reference = load_reference(policy, accelerator, args)
    groups = [{"params": [p for p in policy.parameters() if p.requires_grad], "peak_lr": args.learning_rate}]
    # Adam keeps moments for each tensor, so a second view of every weight gives ReLIFT a second optimiser.
    trained = [p for p in policy.parameters() if p.requires_grad]
    views = [p.detach() for p in trained] if args.method == "relift" else []
    groups.append({"params": views, "peak_lr": args.learning_rate})
    optimizer = torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True)
    batcher = MicroBatcher(accelerator, args, sharing_reach(model, args))
    sampler = sampler_class(model, stop_tokens(model, tokenizer, args.stop), max_length, args)
    devices = f"{accelerator.num_processes} x {accelerator.device.type}"
    notify(f"{args.model} on {devices}, with {sampler_class.__name__}")

    def evaluate_if_due(step: int) -> None:
        if eval_prompts and run.needs_evaluation(step):
            keep_awake(sampler, True)
            rewards.set_progress(step, args.steps)
            run.log_evaluation(step, evaluate(step, sampler, eval_prompts, rewards, tokenizer, args))

    def imitate(step: int, chosen: list[tuple[int, ...]], rng: random.Random) -> dict[str, float]:
        """One optimiser step on a demonstration of each chosen prompt."""
        experts = [Completion(Prompt(list(ids), {}, ""), rng.choice(answers[ids]), [], False) for ids in chosen]
        mask = length_mask([len(c.ids) for c in experts])
        expert_batch = Batch(mask, mask * 0, mask * 0, mask * 0, weights=mask / mask.sum())
        update = batcher.backward(policy, compute_expert_loss, experts, list(range(len(experts))), expert_batch)
        norm = whole(nn.utils.get_total_norm([p.grad for p in trained if p.grad is not None])).item()
        for view, weight in zip(views, trained):
            view.grad = weight.grad
            weight.grad = None
        optimizer_step(optimizer, update, step, args)
        return {"expert_nll": update["expert_nll"], "expert_grad_norm": norm, "demonstrations": len(experts)}

    def end_step(step: int, metrics: dict[str, float], completions: list[Completion], advantages: list[float]) -> None:
        run.log(step, {"demonstrations": 0} | metrics | run.times, completions, advantages)
        if run.needs_save(step):
            run.save(step, position, model, tokenizer, optimizer)
        evaluate_if_due(step)

    steps_done, position = run.start(optimizer)  # `position` counts the prompts drawn so far
    unsolved = run.state.setdefault("unsolved", [])
    norms = run.state.setdefault("norms", [])
    evaluate_if_due(steps_done)
    for step in run.steps(steps_done):
        rng = random.Random(f"{args.seed} {step}")  # the same in every process, and after a resume
        set_seed(rng.getrandbits(31), device_specific=True)  # for rewards that draw random numbers
        rewards.set_progress(step - 1, args.steps)

        # SASR: this step may be one of imitation alone.
        chooser = random.Random(f"{args.seed} {step} imitation")
        chance = imitation_chance(step, norms, args)
        if chooser.random() < chance:
            keep_awake(sampler, False)
            metrics = imitate(step, chooser.sample(list(answers), min(args.experts_per_update, len(answers))), chooser)
            norms.append(metrics["expert_grad_norm"])
            run.lap("update")
            end_step(step, metrics | {"imitation_chance": chance, "generated_tokens": 0}, [], [])
            continue
        keep_awake(sampler, True)

        # 1. Sample a group of completions for each prompt, and score them.
        prompts = train_prompts.take(position, args.prompts_per_step)
        position += len(prompts)
        completions = sample(sampler, prompts, args.group_size, args.temperature, rng)
        run.lap("generate")
        score(completions, rewards, tokenizer)
        metrics = rollout_metrics(completions, args)
        keep_awake(sampler, False)
        run.lap("score")

        # 2. Turn the scores into advantages.
        scores, batch = make_batch(completions, args)
        everyone = list(range(len(completions)))
        if args.kl_coef:
            with adapters_off(model, args):
                batch.ref_logprobs = batcher.infer(reference, completions, everyone)
        check_groups([c.prompt.ids for c in completions], args.group_size)
        batch.advantages = compute_advantages(scores, batch, args)

        # 3. Take one optimiser step for each minibatch. Completions that have no gradient are skipped.
        useful = worth_computing(batch, args)
        schedule = list(minibatches(len(completions), set(useful), rng, args))
        if len(schedule) > 1 and batch.old_logprobs is None:  # the first update will change the weights
            computed = sorted({i for _, kept in schedule for i in kept})
            batch.old_logprobs = batcher.infer(policy, completions, computed)
        updates = []
        for minibatch, kept in schedule:
            batch.weights[minibatch] = loss_weights(batch.mask[minibatch], args)
            update = batcher.backward(policy, compute_loss, completions, kept, batch)
            update["grad_norm"] = optimizer_step(optimizer, update, step, args)
            updates.append(update)

        # ReLIFT: imitate on the newest unsolved prompts, once there are enough.
        if args.method == "relift":
            unsolved += [ids for ids in unsolved_prompts(completions, args) if ids in answers]
            if len(unsolved) >= args.experts_per_update:
                metrics |= imitate(step, unsolved[-args.experts_per_update :], chooser)
                del unsolved[-args.experts_per_update :]
                run.flat_steps = 0  # demonstrations teach even while the reward is flat
            metrics["unsolved_prompts"] = len(unsolved)
        else:
            metrics["imitation_chance"] = chance
        run.lap("update")

        # 4. Log, save and evaluate. The save comes first, so that a failed evaluation costs no training.
        metrics |= {name: fmean(update[name] for update in updates) for name in updates[0]}
        metrics["zero_advantage_fraction"] = 1 - batch.advantages.any(1).float().mean().item()
        mean_advantages = batch.advantages.sum(1) / batch.mask.sum(1).clamp(min=1)
        end_step(step, metrics, completions, mean_advantages.tolist())

    keep_awake(sampler, False)
    return run.finish()


def minibatches(count: int, useful: set[int], rng: random.Random, args: Args) -> Iterator[tuple[list[int], list[int]]]:
    """Each optimiser step's completions, and those of them to compute. Groups are shuffled whole."""
    groups = torch.arange(count).split(args.group_size)
    for _ in range(args.update_epochs):
        order = torch.cat(rng.sample(groups, len(groups)))
        for part in order.tensor_split(min(args.num_minibatches, count)):
            minibatch = part.tolist()
            kept = [i for i in minibatch if i in useful]
            yield minibatch, kept or minibatch[:1]  # one stays, since Adam moves even on a zero gradient


def optimizer_step(optimizer: torch.optim.Optimizer, update: dict[str, float], step: int, args: Args) -> float:
    """Steps unless something is not finite. Returns the policy's gradient norm before clipping."""
    warmup = min(1, step / max(1, args.warmup_steps))
    progress = max(0, step - 1 - args.warmup_steps) / max(1, args.steps - args.warmup_steps)
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    norms = []
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * warmup * decay[args.lr_schedule]
        norms.append(whole(nn.utils.clip_grad_norm_(group["params"], args.max_grad_norm)).item())
    if math.isfinite(sum(update.values()) + sum(norms)):
        optimizer.step()
    else:
        notify(f"WARNING: step {step} skips an update that is not finite. Try a lower --learning-rate.")
    optimizer.zero_grad()
    return norms[0]


# Generation =======================================================================================

Request = tuple[list[int], int]  # a prompt's token ids, and the seed of one completion
Reply = tuple[list[int], list[float]]  # that completion's token ids, and their log-probs


@dataclass
class Completion:
    prompt: Prompt
    ids: list[int]
    logprobs: list[float]
    truncated: bool  # it ran into --max-new-tokens
    text: str = field(init=False)
    score: Score = field(init=False)
    at_stop_string: bool = field(default=False, kw_only=True)  # one of --stop ended it, and not an EOS


def sample(sampler: Sampler, prompts: list[Prompt], n: int, temperature: float, rng: random.Random) -> list[Completion]:
    """n completions for each prompt, group after group. Each has a seed, whichever process makes it."""
    prompts = [prompt for prompt in prompts for _ in range(n)]
    requests = [(prompt.ids, rng.getrandbits(62)) for prompt in prompts]
    replies = gather_object(sampler.generate(my_share(requests), temperature))
    completions = []
    for prompt, (ids, logprobs) in zip(prompts, replies):
        at_eos = ids[-1] in sampler.stop_ids
        at_string = not at_eos and ends_with_string(ids, sampler.stop_ids)
        truncated = not (at_eos or at_string)
        completions.append(Completion(prompt, ids, logprobs, truncated, at_stop_string=at_string))
    return completions


def make_batch(completions: list[Completion], args: Args) -> tuple[Tensor, Batch]:
    """The rewards, [N], and a batch to fill in. Every process holds the whole rollout."""
    rewards = fill_unscored([c.score.total for c in completions], args.group_size)
    mask = length_mask([len(c.ids) for c in completions])
    logprobs = pad([c.logprobs for c in completions])
    zeros = {name: torch.zeros_like(mask) for name in ("ref_logprobs", "advantages", "weights")}
    return torch.tensor(rewards, device=mask.device), Batch(mask, logprobs, **zeros)


def evaluate(
    step: int, sampler: Sampler, prompts: list[Prompt], rewards: Rewards, tokenizer: Any, args: Args
) -> dict[str, float]:
    """Scores one greedy completion of each prompt, and --eval-samples sampled ones for pass@k."""
    set_seed(args.seed)
    rng = random.Random(args.seed)
    greedy = sample(sampler, prompts, 1, 0.0, rng)
    sampled = sample(sampler, prompts, args.eval_samples, args.temperature, rng) if args.eval_samples else []
    score(greedy + sampled, rewards, tokenizer)
    return report_evaluation(step, greedy, sampled)


class VllmSampler:
    """A vLLM engine in this process. It wakes to the current weights, and sleeps to free the GPU."""

    @explain_memory_errors(vllm=True)
    def __init__(self, model: Any, stop_ids: list[int], max_length: int, args: Args) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        import vllm

        self.model = model
        self.stop_ids = stop_ids
        self.args = args
        self.on_gpu = torch.cuda.is_available()
        self.stays_awake = False
        self.params = partial(vllm.SamplingParams, logprobs=0, ignore_eos=True, skip_special_tokens=False)
        processes = PartialState().num_processes
        options: dict[str, Any] = dict(
            dtype=str(compute_dtype(args)).removeprefix("torch."),
            max_model_len=max_length,
            max_num_seqs=min(512, math.ceil(args.prompts_per_step * args.group_size / processes)),
            logprobs_mode="processed_logprobs",  # after temperature, like the trainer's
            language_model_only=True,
            trust_remote_code=args.trust_remote_code,
            distributed_executor_backend="external_launcher" if processes > 1 else "uni",
            gpu_memory_utilization=args.vllm_memory_fraction,
            kv_cache_memory_bytes=None if self.on_gpu else 2**30,
            enable_sleep_mode=self.on_gpu,
            enforce_eager=not self.on_gpu,
            use_tqdm_on_load=False,
        )
        self.engine = vllm.LLM(args.model, **options | vllm_options(args))
        self.awake = True
        self.sleep()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Layer by layer, and as they are on disk: transformers renames or fuses some as it loads them."""
        from transformers.core_model_loading import revert_weight_conversion

        def layer_number(named_weight: tuple[str, Tensor]) -> list[str]:
            return re.findall(r"\d+", named_weight[0])[:1]

        for _, layer in itertools.groupby(merged_weights(self.model), layer_number):
            yield from revert_weight_conversion(self.model, dict(layer)).items()

    def wake(self) -> None:
        if self.on_gpu:
            torch.cuda.empty_cache()
            self.engine.wake_up()
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": self.weights()})
        self.engine.reset_prefix_cache()  # it holds the old weights' keys and values
        self.awake = True

    def sleep(self) -> None:
        if self.awake and self.on_gpu:
            self.engine.sleep(level=2)  # drops the weights too
        self.awake = False

    @explain_memory_errors(vllm=True)
    def generate(self, requests: list[Request], temperature: float) -> list[Reply]:
        if not self.awake:
            self.wake()
        strings = list(getattr(self.stop_ids, "strings", []))
        ends = dict(max_tokens=self.args.max_new_tokens, stop_token_ids=list(self.stop_ids), stop=strings)
        common = partial(self.params, temperature=temperature, detokenize=bool(strings), **ends)
        params = [common(seed=seed) for _, seed in requests]
        prompts: list[Any] = [{"prompt_token_ids": ids} for ids, _ in requests]
        replies = []
        for result in self.engine.generate(prompts, params, use_tqdm=False):
            output: Any = result.outputs[0]
            logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs)]
            replies.append((list(output.token_ids), logprobs))
        if not self.stays_awake:
            self.sleep()
        return replies


@dataclass
class TorchSampler:
    """Decodes with the model in training. Completions share a row of the batch until they differ."""

    model: Any
    stop_ids: list[int]
    max_length: int
    args: Args

    def generate(self, requests: list[Request], temperature: float) -> list[Reply]:
        # A token in the cache takes far less memory than one in training, hence the factor of 32.
        size = max(1, 32 * self.args.micro_batch_tokens // self.max_length)
        replies = []
        with torch.no_grad(), autocast(self.model.device, self.args):
            for start in range(0, len(requests), size):
                replies += self.decode(requests[start : start + size], temperature)
        return replies

    def decode(self, requests: list[Request], temperature: float) -> list[Reply]:
        rngs = [random.Random(seed) for _, seed in requests]
        replies: list[Reply] = [([], []) for _ in requests]
        prompts = list(dict.fromkeys(tuple(ids) for ids, _ in requests))
        # For each unfinished completion, the row of the batch that holds its tokens so far.
        row_of = {i: prompts.index(tuple(ids)) for i, (ids, _) in enumerate(requests)}
        input_ids = pad([ids[::-1] for ids in prompts]).flip(1)  # padded on the left, to end together
        mask = pad([[1] * len(ids) for ids in prompts]).flip(1)
        cache = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        options: dict[str, Any] = {"use_cache": True, "logits_to_keep": 1}
        for _ in range(self.args.max_new_tokens):
            position_ids = (mask.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
            output = self.model(input_ids, attention_mask=mask, position_ids=position_ids, **options)
            probs = output.logits[:, -1].float().div_(temperature or 1).softmax(1)  # [rows, vocabulary]
            rows = list(row_of.values())
            if temperature:  # take the token at which the cumulative probability passes a uniform draw
                cumulative = probs.cumsum(1)[rows]
                draws = cumulative.new_tensor([[1 - rngs[i].random()] for i in row_of])
                tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]
            else:
                tokens = probs.argmax(1)[rows]

            branches: dict[tuple[int, int], int] = {}  # (row, token) -> its row in the next pass
            for i, token, logprob in zip(list(row_of), tokens.tolist(), probs[rows, tokens].log().tolist()):
                ids, logprobs = replies[i]
                ids.append(token)
                logprobs.append(logprob)
                if token in self.stop_ids or ends_with_string(ids, self.stop_ids):
                    del row_of[i]
                else:
                    row_of[i] = branches.setdefault((row_of[i], token), len(branches))
            if not branches:
                break
            parents, next_tokens = mask.new_tensor(list(branches)).unbind(1)
            options[cache] = output[cache]
            if parents.tolist() != list(range(len(mask))):
                options[cache].reorder_cache(parents)
            input_ids = next_tokens[:, None]
            mask = nn.functional.pad(mask[parents], (0, 1), value=1)
        return replies


def grouped_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kw: Any) -> Any:
    """In decoding, heads that share keys become queries of one head, so that the cache is not copied."""
    if query.shape[2] > 1 or query.shape[1] == key.shape[1]:  # [rows, heads, tokens, width]
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kw)
    queries = query.reshape(*key.shape[:2], -1, key.shape[3])
    output = scaled_dot_product_attention(queries, key, value, attention_mask, scale=kw.get("scaling"))
    return output.reshape(len(query), 1, query.shape[1], -1), None


Sampler = TorchSampler | VllmSampler


def choose_sampler(args: Args, accelerator: Accelerator) -> type[Sampler]:
    return VllmSampler if uses_vllm(args, sharded=accelerator.is_fsdp2) else TorchSampler


def keep_awake(sampler: Sampler, awake: bool) -> None:
    """While the weights don't change, vLLM may keep its copy of them from one call to the next."""
    if isinstance(sampler, VllmSampler):
        sampler.stays_awake = awake
        if not awake:
            sampler.sleep()


# Log-probabilities ================================================================================


class Policy(nn.Module):
    """Gives the log-probs of sampled tokens. DDP and FSDP hook `forward`, so the head runs inside it too."""

    def __init__(self, model: Any, args: Args) -> None:
        super().__init__()
        self.model = model
        self.args = args
        self.chunk = args.micro_batch_tokens // 2 + 1  # the tokens whose logits exist at once
        self.plain_head = has_plain_head(model)
        self._no_split_modules = model._no_split_modules  # the layers that FSDP shards
        if not self.plain_head:
            notify("note: this model changes its logits after the head, so they are not computed in chunks.")

    def forward(self, inputs: dict[str, Any], predictors: Tensor, targets: Tensor, entropy: bool = False) -> Tensor:
        """[targets], or [targets, 2] with the entropy beside each log-prob."""
        network = self.model.base_model if self.plain_head else self.model
        states = network(**inputs)[0].flatten(0, 1).index_select(0, predictors)  # [targets, hidden]
        head = partial(self.head, entropy=True) if entropy else self.head
        *early, last = zip(states.split(self.chunk), targets.split(self.chunk))
        # Only one chunk's logits exist at a time: backward starts with the last, and recomputes the others.
        return torch.cat([checkpoint(head, *chunk, use_reentrant=False) for chunk in early] + [head(*last)])

    def head(self, states: Tensor, targets: Tensor, entropy: bool = False) -> Tensor:
        logits = (self.model.get_output_embeddings()(states) if self.plain_head else states).float()
        logits = logits if self.args.temperature == 1 else logits / self.args.temperature
        logprobs = -cross_entropy(logits, targets, reduction="none")
        if not entropy:
            return logprobs
        distribution = torch.distributions.Categorical(logits=logits, validate_args=False)
        return torch.stack([logprobs, distribution.entropy()], 1)


@torch.no_grad()
def has_plain_head(model: Any) -> bool:
    """Some models scale or cap their logits. A copy without layers tells, since a layer may need a GPU."""
    substitutes = {id(parameter): parameter for parameter in model.parameters()}  # so no weight is copied
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and any(map(is_layer, module)):
            substitutes[id(module)] = nn.ModuleList()
    bare = copy.deepcopy(model, substitutes)
    ids = torch.arange(4, device=model.device)[None]
    logits = bare.get_output_embeddings()(bare.base_model(ids, use_cache=False)[0])
    return torch.equal(logits.float(), bare(ids, use_cache=False).logits.float())


@dataclass
class MicroBatcher:
    """Runs a network over chosen completions of a rollout, in micro-batches spread over the processes."""

    accelerator: Accelerator
    args: Args
    reach: int  # attention over this many tokens costs as much as one more token; 0 shares no prefix

    def passes(
        self, network: nn.Module, completions: list[Completion], members: list[int], entropy: bool = False
    ) -> Iterator[tuple[Tensor, Tensor, bool]]:
        """Yields each micro-batch's completions, [n], their output, [n, T], and whether it counts."""
        rank = self.accelerator.process_index
        world = self.accelerator.num_processes
        forward = partial(network, entropy=True) if entropy else network
        longest = max(len(c.ids) for c in completions)
        micro_batches = pack(completions, members, self.args.micro_batch_tokens, self.reach)
        for start in range(0, len(micro_batches), world):
            # Every process must make as many passes: one that has run out repeats the last, with no weight.
            rows = micro_batches[min(start + rank, len(micro_batches) - 1)]
            counts = start + rank < len(micro_batches)
            index = pad([[i for row in rows for i in row.predictors]])[0]
            # DDP averages the gradient once, in the last pass. FSDP must do so in each, to keep it sharded.
            sync = start + world >= len(micro_batches) or self.accelerator.is_fsdp2
            with nullcontext() if sync else self.accelerator.no_sync(network):
                with autocast(self.accelerator.device, self.args):
                    values = run_rows(forward, rows, completions, longest)
                yield index, values, counts

    @torch.no_grad()
    def infer(self, network: nn.Module, completions: list[Completion], members: list[int]) -> Tensor:
        """The network's output for every token, [N, T]; zeros for completions that aren't members."""
        longest = max(len(c.ids) for c in completions)
        result = torch.zeros(len(completions), longest, device=self.accelerator.device)
        for index, values, counts in self.passes(network, completions, members):
            result[index] = values * counts
        return reduce(result, "sum")

    def backward(
        self, network: nn.Module, loss_function: Any, completions: list[Completion], members: list[int], batch: Batch
    ) -> dict[str, float]:
        """Accumulates one minibatch's gradient. Returns its loss, and each metric's mean over tokens."""
        entropy = reads_entropy(loss_function, batch, self.args)
        sums: dict[str, Any] = defaultdict(float)
        for index, values, counts in self.passes(network, completions, members, entropy):
            part = batch[index]
            if entropy:
                values, part.entropy = values.unbind(2)
            loss, metrics = loss_function(values, part, self.args)
            (loss * counts * self.accelerator.num_processes).backward()  # undoes the mean over processes
            for name, per_token in metrics.items():
                sums[name] += (per_token.detach() * part.mask).sum() * counts
            sums["loss"] += loss.detach() * counts
        totals = dict(zip(sums, reduce(torch.stack(list(sums.values())), "sum").tolist()))
        tokens = max(1, batch.mask[members].sum().item())
        return {name: total if name == "loss" else total / tokens for name, total in totals.items()}


def reads_entropy(loss_function: Any, batch: Batch, args: Args) -> bool:
    """Tries the loss on one completion, in a batch that has no entropy yet."""
    try:
        loss_function(batch.sampler_logprobs[:1].clone().requires_grad_(), batch[:1], args)
    except AttributeError as error:
        if error.name == "entropy":
            return True
        raise
    return False


def worth_computing(batch: Batch, args: Args) -> list[int]:
    """Leaves out the completions that have no advantage, unless the loss gives any of them a gradient."""
    everyone = list(range(len(batch.mask)))
    has_advantage = batch.advantages.any(1)
    if has_advantage.all() or not args.share_prefix or reads_entropy(compute_loss, batch, args):
        return everyone
    rest = batch[~has_advantage]
    rest.weights = rest.mask
    rest.old_logprobs = rest.sampler_logprobs
    for shift in (0, 1, -1, -10):  # a term may be flat at the sampled log-probs, as the KL is at first
        logprobs = (rest.sampler_logprobs + shift).requires_grad_()
        [gradient] = torch.autograd.grad(compute_loss(logprobs, rest, args)[0], logprobs)
        if gradient.any():
            return everyone
    return has_advantage.nonzero().flatten().tolist()


def sharing_reach(model: Any, args: Args) -> int:
    """A tree's mask would override a sliding window, and recurrent or convolutional layers ignore it."""
    layers = transformers.DynamicCache(config=model.config).layers
    if model.is_backend_compatible() and all(type(layer) is transformers.DynamicLayer for layer in layers):
        return 2 * model.config.get_text_config().hidden_size if args.share_prefix else 0
    notify("note: not all of this model's layers are plain full attention, so prefixes are not shared.")
    return 0


# Models ===========================================================================================


def start_processes() -> Accelerator:
    transformers.logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # with a mask, cuDNN's attention can give NaN gradients
    patience = InitProcessGroupKwargs(backend=None, timeout=timedelta(hours=3))  # for a slow save or judge
    return Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no", kwargs_handlers=[patience])


def load_model(args: Args, trainable: bool) -> Any:
    """Trained weights are float32, since bfloat16 rounds small updates away. Eval mode turns dropout off."""
    frozen = not trainable or args.lora_rank > 0
    model = from_hub(
        transformers.AutoModelForCausalLM,
        args.model,
        dtype=compute_dtype(args) if frozen else torch.float32,
        trust_remote_code=args.trust_remote_code,
        use_kernels=False,  # in eval mode, the hub's kernels would be those without a backward pass
    )
    model.requires_grad_(not frozen)
    if model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation():
        transformers.AttentionInterface.register("grouped_sdpa", grouped_attention)
        transformers.AttentionMaskInterface.register("grouped_sdpa", transformers.masking_utils.sdpa_mask)
        model.set_attn_implementation("grouped_sdpa")
    if trainable and args.lora_rank:
        import peft

        alpha: Any = args.lora_alpha or args.lora_rank
        lora = peft.LoraConfig(r=args.lora_rank, lora_alpha=alpha, target_modules="all-linear")
        lora.fan_in_fan_out = any(isinstance(m, transformers.Conv1D) for m in model.modules())  # as in GPT-2
        model.save_adapter = peft.get_peft_model(model, lora).save_pretrained  # it adapts `model` in place
    if args.gradient_checkpointing:
        for layer in filter(is_layer, model.modules()):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model.eval()


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, transformers.GradientCheckpointingLayer)


def distribute(network: Any, accelerator: Accelerator, args: Args) -> nn.Module:
    """Puts a network on the device: a copy in each process under DDP, or a shard under FSDP."""
    if accelerator.is_fsdp2:
        precision = MixedPrecisionPolicy(param_dtype=compute_dtype(args), reduce_dtype=torch.float32)
        accelerator.state.fsdp_plugin.mixed_precision_policy = precision
    # A model may come with a vision tower. Text never reaches it, so DDP must not wait for its gradient.
    has_tower = any(part.config.sub_configs for part in network.children() if hasattr(part, "config"))
    accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=has_tower)
    return accelerator.prepare(network)


def load_reference(policy: nn.Module, accelerator: Accelerator, args: Args) -> Any:
    """A frozen copy of the starting model. Under LoRA the policy serves, with its adapters off."""
    if args.lora_rank:
        return policy
    if not args.kl_coef:
        return None
    reference = Policy(load_model(args, trainable=False), args)
    if accelerator.is_fsdp2:
        return distribute(reference, accelerator, args)
    return reference.to(accelerator.device)


def adapters_off(model: Any, args: Args) -> Any:
    if not args.lora_rank:
        return nullcontext()
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(model, 0.0)


def merged_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The plain model's weights, one at a time: gathered from shards, with adapters added to a copy."""
    adapters = {
        f"{name}.{getattr(layer, 'parameter_name', 'weight')}".replace(".base_layer", ""): layer
        for name, layer in model.named_modules()
        if hasattr(layer, "get_delta_weight")
    }
    for wrapped_name, weight in model.state_dict().items():
        name = wrapped_name.replace(".base_layer", "")
        if name in adapters:
            yield name, whole(weight) + whole(adapters[name].get_delta_weight("default")).detach()
        elif ".lora_" not in name:
            yield name, whole(weight)


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


# Records ==========================================================================================

SCRIPT = Path(__file__)


class Run(RunFolder):
    """The run's folder, its progress bar and wandb. What you put in `state` survives a resume."""

    def __init__(self, args: Args) -> None:
        super().__init__(args, SCRIPT, MAY_CHANGE)

    def start(self, optimizer: torch.optim.Optimizer) -> tuple[int, int]:
        """Loads the checkpoint, if there is one. Returns the steps done and the prompts drawn."""
        return self.begin(partial(restore, optimizer))

    def save(self, step: int, position: int, model: Any, tokenizer: Any, optimizer: torch.optim.Optimizer) -> None:
        def collect(tensor: Tensor) -> Tensor:
            """Every process helps to gather the shards, and only the main one keeps them."""
            tensor = whole(tensor).detach().to("cpu" if self.main else "meta")
            return tensor.float() if tensor.is_floating_point() else tensor

        tied = model.all_tied_weights_keys
        weights = {name: collect(weight) for name, weight in merged_weights(model) if name not in tied}
        writers: dict[str, Any] = {"model": partial(write_model, model, weights, tokenizer)}
        if self.args.lora_rank:
            named = model.named_parameters(prefix="base_model.model")  # as peft names them
            lora = {name: collect(p) for name, p in named if ".lora_" in name}
            writers["adapter"] = partial(model.save_adapter, state_dict=lora, save_embedding_layers=False)
        states = [{"weight": p, **optimizer.state[p]} for p in optimised(optimizer) if self.args.save_every]
        parameters = [{name: collect(tensor) for name, tensor in state.items()} for state in states]
        self.write(step, position, writers, parameters)


def optimised(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def restore(optimizer: torch.optim.Optimizer, saved: list[dict[str, Tensor]]) -> None:
    """Puts saved weights and Adam's moments back, sharded as the parameters are now."""
    parameters = optimised(optimizer)
    if [p.shape for p in parameters] != [tensors["weight"].shape for tensors in saved]:
        raise InputError("checkpoint/state.pt does not fit the model. Restore the run's starting model.")
    for p, tensors in zip(parameters, saved):
        for name, tensor in tensors.items():
            tensor = tensor.to(p.device, copy=True)
            if isinstance(p, DTensor) and name != "step":
                tensor = distribute_tensor(tensor, p.device_mesh, p.placements)
            optimizer.state[p][name] = tensor
        p.detach().copy_(optimizer.state[p].pop("weight"))


if __name__ == "__main__":
    import tyro

    with exit_cleanly():
        train(tyro.cli(Args))
