"""CISPO: Clipped IS-weight Policy Optimization (arXiv 2506.13585), and ScaleRL (arXiv 2510.13786).

GRPO's clip silences a token once its probability has moved far, and rare, pivotal tokens move furthest.
CISPO caps the token's importance weight instead, so every token keeps a gradient. As in ScaleRL, the weight
is relative to the sampler, and so covers its rounding too. The cap of 5 is TRL's setting for ScaleRL.

    python variants/cispo.py
    python variants/cispo.py --advantage-scale centred --loss-aggregation prompt --drop-flat-groups --retire-at 0.9

The second command is ScaleRL's loss and data rule, without its asynchronous sampling and forced answers.
"""

import copy
import itertools
import math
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
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
import transformers
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState
from accelerate.utils import gather_object, reduce, set_seed
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from utils.completions import Completion, by_group, empty_groups, group_members, rollout_tensors, split_groups
from utils.data import Prompt, Stops, fingerprint, load_prompts, load_tokenizer, stop_tokens
from utils.data.packing import pack, pad, run_rows, tree_reach
from utils.errors import notify
from utils.kernels import use_fast_kernels
from utils.rewards import Rewards
from utils.runs import devices, rounding
from utils.runs.checkpoints import adapter_writer, merged_weights
from utils.runs.engine import create_vllm_engine
from utils.runs.exits import exit_cleanly, guarded
from utils.runs.flags import check_bounds
from utils.runs.folder import RunFolder
from utils.runs.loading import load_causal_lm, longest_sequence, lora_targets
from utils.sampling import Reply, Request, Sampler, TorchSampler
from utils.scoring import mean_over_updates, report_evaluation, rollout_metrics, score
from utils.skipping import LossFunction, is_zero_without, map_tensors, seems_to_read_entropy, token_means


@dataclass
class Args:
    """Train a language model with CISPO."""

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
    chat_template_kwargs: str = ""  # switches for the chat template, as JSON
    reward: tuple[str, ...] = ()  # built-ins, file.py:function or models; the task's own, or math, if empty
    reward_weights: tuple[float, ...] = ()  # each reward's weight in the sum; all 1 if empty

    # Sampling
    steps: int = 30  # rollouts to train on; 0 only evaluates
    prompts_per_step: int = 6  # prompts in a rollout, over all processes
    group_size: int = 8  # completions for each prompt
    max_prompt_tokens: int = 1_000_000  # training drops longer prompts, and those that the model can't hold
    max_new_tokens: int = 0  # longer completions are cut off; 0 is the task's own limit, or 512
    stop: tuple[str, ...] = ()  # strings that end a completion, such as '</answer>'
    temperature: float = 1.0  # for sampling, and for every log-prob
    seed: int = 1  # fixes the prompts' order and the samples

    # Algorithm
    advantage_scale: Literal["group", "batch", "centred", "none"] = "group"  # whose std divides the advantage
    loss_aggregation: Literal["sequence", "token", "prompt", "constant"] = "token"  # how losses are averaged
    max_weight: float = 5.0  # a token's importance weight is capped at this
    drop_flat_groups: bool = False  # take groups of equal rewards out of the loss's denominator
    retire_at: float | None = None  # a prompt is not drawn again once this share of its group is right
    kl_coef: float = 0.0  # weight of the KL to the starting model; 0 loads no reference
    entropy_coef: float = 0.0  # weight of a bonus for the entropy over the whole vocabulary

    # Optimiser
    learning_rate: float = 1e-5  # AdamW's rate; about 1e-6 suits long runs of larger models
    update_epochs: int = 1  # passes over each rollout
    num_minibatches: int = 2  # optimiser steps in each pass
    warmup_steps: int = 0  # steps over which the rate rises linearly
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"  # how the rate then falls toward 0
    weight_decay: float = 0.0  # AdamW's decoupled weight decay
    max_grad_norm: float = 1.0  # the gradient is clipped to this norm

    # Speed and memory
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto is bfloat16 where that is fast
    loss_scale: float = 4096.0  # in float16 it multiplies the loss, to keep small gradients; it adapts
    sampler: Literal["auto", "torch", "vllm"] = "auto"  # auto is vLLM if it is installed and there is a GPU
    vllm_memory_fraction: float = 0.4  # vLLM's share of a GPU while it generates
    tensor_parallel_size: int = 1  # processes, and so GPUs, that share one vLLM engine
    vllm_kwargs: str = "{}"  # further options for vLLM's engine, as JSON
    micro_batch_tokens: int = 0  # tokens in a pass; sets memory, never the gradient. 0 fits it to the device
    share_prefix: bool = True  # off gives the plain path: the same gradient, with nothing shared or skipped
    lora_rank: int = 0  # train LoRA adapters of this rank; 0 trains every weight
    lora_alpha: float | None = None  # adapters are scaled by this over the rank; the rank by default
    lora_experts: bool = True  # adapt a mixture's experts too
    gradient_checkpointing: bool = False  # recompute activations to save memory

    # Evaluation and records
    eval_every: int = 10  # steps between evaluations; 0 for none
    eval_prompts: int | None = None  # the most prompts; by default all of --eval-dataset, or 100 held out
    eval_samples: int = 0  # samples for each prompt, for pass@k and maj@k beside the greedy score
    eval_temperature: float | None = None  # of those samples; --temperature by default
    eval_top_p: float = 1.0  # they draw only among the likeliest tokens that together have this probability
    eval_max_new_tokens: int | None = None  # the evaluation's token limit; --max-new-tokens by default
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
        check_bounds(self, least={"group_size": 2, "max_weight": 1, "retire_at": 1e-3}, most={"retire_at": 1})


# The algorithm ====================================================================================


@dataclass
class Batch:
    """N completions as tensors, [N, T] and padded on the right. Only `entropy` has a gradient."""

    step: int  # counted from 1
    group: Tensor  # [N]: the number of each completion's group
    mask: Tensor  # 1 on sampled tokens, the EOS included
    sampler_logprobs: Tensor  # as the sampler reported them
    advantages: Tensor
    weights: Tensor  # each token's share of its minibatch's loss
    old_logprobs: Tensor | None = None  # under the weights that sampled; None while those are current
    ref_logprobs: Tensor = field(init=False, repr=False)  # under the starting model; only with --kl-coef
    entropy: Tensor = field(init=False, repr=False)  # of the whole vocabulary; computed if the loss reads it

    def __getitem__(self, index: Tensor | slice) -> Batch:
        return map_tensors(self, lambda tensor: tensor[index])


def compute_advantages(rewards: Tensor, batch: Batch, args: Args) -> Tensor:
    """A = (R - group mean) / (group std + 1e-6), the same for every token of a completion. [N] -> [N, T]"""
    groups = by_group(rewards.float(), batch.group)  # [prompts, G]
    advantages = groups - groups.mean(1, keepdim=True)
    if args.advantage_scale != "none":
        std = groups.std(1, keepdim=True) if args.advantage_scale == "group" else groups.std()
        if args.advantage_scale == "centred":  # the whole batch's, once each group's mean is taken away
            std = advantages.std()
        advantages = advantages / (std + 1e-6)
    # Equal rewards must give exactly 0: dividing by a tiny std would magnify their mean's rounding error.
    varies = (groups != groups[:, :1]).any(1, keepdim=True)
    return (advantages * varies).view(-1, 1) * batch.mask


def compute_loss(logprobs: Tensor, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the loss, and per-token metrics. `logprobs`, [N, T], has the gradient."""
    old_logprobs = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
    ratio = (logprobs - old_logprobs).exp()
    mismatch = old_logprobs - batch.sampler_logprobs  # sampler and trainer round differently
    weight = (ratio * mismatch.exp()).detach()
    losses = -weight.clamp(max=args.max_weight) * batch.advantages * logprobs
    metrics = {"clip_fraction": weight > args.max_weight, "sampler_logprob_gap": mismatch.abs()}
    metrics["rescued_fraction"] = batch.advantages.sign() * (ratio - 1) > 0.2  # GRPO's clip would stop these
    if args.kl_coef:
        log_ratio = (batch.ref_logprobs - logprobs).clamp(max=20)  # keeps exp, and its gradient, finite
        metrics["kl"] = log_ratio.exp() - 1 - log_ratio  # the k3 estimator
        losses = losses + args.kl_coef * metrics["kl"]
    if args.entropy_coef:
        losses = losses - args.entropy_coef * batch.entropy
    return (losses * batch.weights).sum(), metrics


def loss_weights(mask: Tensor, groups: Tensor, args: Args) -> Tensor:
    """Each token's share of a whole minibatch's loss, so that cutting it up cannot change the gradient."""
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


def solved(completions: list[Completion], args: Args) -> set[str]:
    """The prompts to retire: too easy to teach any more."""
    groups = split_groups(completions)
    rates = {fingerprint(group[0].prompt).hex(): fmean(c.score.task >= 1 for c in group) for group in groups}
    return {prompt for prompt, rate in rates.items() if args.retire_at and rate >= args.retire_at}


# Training =========================================================================================


@guarded()
def train(args: Args) -> Path:
    """Runs the whole algorithm and returns the run's folder."""
    accelerator = start_processes()
    run = RunFolder(args, Path(__file__))
    args = run.args  # a copy, which the loop may change

    # The task. Bad input is refused here, before any weights load.
    sampler_class = VllmSampler if devices.uses_vllm(args) else TorchSampler
    tokenizer = load_tokenizer(args)
    train_prompts, eval_prompts = load_prompts(args, tokenizer, run.data)
    all_prompts = [*train_prompts, *eval_prompts]
    rewards = Rewards(args.reward, args.reward_weights, all_prompts, *devices.placement(args))
    max_length = longest_sequence([prompt.ids for prompt in all_prompts], args)

    # The networks, their optimiser and the sampler.
    set_seed(args.seed)
    model = load_model(args, trainable=True)
    policy = distribute(Policy(model, args), accelerator, args)
    reference = load_reference(policy, accelerator, args) if args.kl_coef else None
    groups = [{"params": [p for p in policy.parameters() if p.requires_grad], "peak_lr": args.learning_rate}]
    optimizer = torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True)
    batcher = MicroBatcher(accelerator, args, sharing_reach(model, args))
    sampler = sampler_class(model, stop_tokens(model, tokenizer, args.stop), max_length, args)
    optimizer.register_step_post_hook(lambda *_: sampler.sleep())  # so it never samples from old weights

    # A resume brings back the steps that are done, and the position in the stream of prompts.
    steps_done, position = run.start(model, tokenizer, optimizer, sampler=sampler_class.__name__)
    retired = run.state.setdefault("retired", set())
    distinct_prompts = len(set(map(fingerprint, train_prompts)))
    evaluate_if_due(steps_done, run, sampler, eval_prompts, rewards, tokenizer)
    for step in run.steps(steps_done):
        rng = random.Random(f"{args.seed} {step}")  # the same in every process, and after a resume
        set_seed(rng.getrandbits(31), device_specific=True)  # for rewards that draw random numbers
        rewards.set_progress(step - 1, args.steps)

        # 1. Sample a group of completions for each prompt, and score them.
        if len(retired) >= distinct_prompts:
            run.alerts.notify_once("note: every prompt has been retired, so all come back. The data is too easy.")
            retired.clear()
        prompts: list[Prompt] = []
        while len(prompts) < args.prompts_per_step:
            prompts += [p for p in train_prompts.take(position, 1) if fingerprint(p).hex() not in retired]
            position += 1
        completions = sample(sampler, prompts, args.group_size, args.temperature, rng)
        run.lap("generate")
        score(completions, rewards, tokenizer)
        metrics = rollout_metrics(completions)
        retired |= solved(completions, args)
        metrics["retired_prompts"] = len(retired)
        sampler.sleep()
        run.lap("score")

        # 2. Turn the scores into advantages.
        scores, batch = make_batch(completions, args, step)
        if args.kl_coef:
            with adapters_off(model, args):
                batch.ref_logprobs = batcher.infer(reference, completions)
        batch.advantages = compute_advantages(scores, batch, args)
        if args.drop_flat_groups:
            varies = by_group(batch.advantages.any(1), batch.group).any(1)
            batch.mask *= varies[batch.group, None]

        # 3. Take one optimiser step for each minibatch. Completions that have no gradient are skipped.
        schedule = list(minibatches(completions, set(worth_computing(batch, args)), rng, args))
        if len(schedule) > 1 and batch.old_logprobs is None:  # the first update will change the weights
            computed = sorted({i for _, kept in schedule for i in kept})
            batch.old_logprobs = batcher.infer(policy, completions, computed)
        updates = []
        for minibatch, kept in schedule:
            batch.weights[minibatch] = loss_weights(batch.mask[minibatch], batch.group[minibatch], args)
            update = batcher.backward(policy, compute_loss, completions, kept, batch, minibatch)
            update["grad_norm"] = optimizer_step(optimizer, update, step, args)
            updates.append(update)
        run.lap("update")

        # 4. Log, save and evaluate. The save comes first, so that a failed evaluation costs no training.
        metrics |= mean_over_updates(updates)
        metrics["zero_advantage_fraction"] = 1 - batch.advantages.any(1).float().mean().item()
        mean_advantages = batch.advantages.sum(1) / batch.mask.sum(1).clamp(min=1)
        run.log(step, metrics, completions, mean_advantages.tolist())
        run.save_if_due(step, position)
        evaluate_if_due(step, run, sampler, eval_prompts, rewards, tokenizer)

    return run.finish()


# From here on, every script has the same text. First, the optimiser's steps =======================


def minibatches(
    completions: list[Completion], useful: set[int], rng: random.Random, args: Args
) -> Iterator[tuple[list[int], list[int]]]:
    """Each optimiser step's completions, and those of them to compute. Groups are shuffled whole."""
    groups = group_members(completions)
    for _ in range(args.update_epochs):
        order = torch.tensor([i for group in rng.sample(groups, len(groups)) for i in group])
        for part in order.tensor_split(min(args.num_minibatches, len(order))):
            minibatch = part.tolist()
            kept = [i for i in minibatch if i in useful]
            yield minibatch, kept or minibatch[:1]  # one stays, since Adam moves even on a zero gradient


def optimizer_step(optimizer: torch.optim.Optimizer, update: dict[str, float], step: int, args: Args) -> float:
    """Returns the policy's gradient norm before clipping, or NaN if it skips an update that is not finite."""
    warmup = min(1, step / max(1, args.warmup_steps))
    progress = max(0, step - 1 - args.warmup_steps) / max(1, args.steps - args.warmup_steps)
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    norms = []
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * warmup * decay[args.lr_schedule]
        devices.unscale(group["params"], args)
        norm = nn.utils.clip_grad_norm_(group["params"], args.max_grad_norm)
        norms.append(devices.whole(norm).item())
    is_finite = math.isfinite(sum(update.values()) + sum(norms))
    if is_finite:
        optimizer.step()
    else:
        notify(f"WARNING: step {step} skips an update that is not finite.")
    devices.adapt_loss_scale(is_finite, args)
    optimizer.zero_grad()
    return norms[0] if is_finite else math.nan


# Generation =======================================================================================


def sample(sampler: Sampler, prompts: list[Prompt], n: int, temperature: float, rng: random.Random) -> list[Completion]:
    """n completions for each prompt, group after group."""
    return complete(sampler, empty_groups(prompts, n, sampler.args.max_new_tokens, rng), temperature)


def complete(sampler: Sampler, drafts: list[Completion], temperature: float, top_p: float = 1) -> list[Completion]:
    """Each draft goes on from the tokens that it has, with its own seed, whichever process takes it."""
    limit = sampler.max_length
    requests = [Request(c.prompt.ids + c.ids, c.seed, c.room(limit), temperature, top_p) for c in drafts]
    replies = gather_object(sampler.generate(devices.my_share(requests)))
    for completion, (ids, logprobs) in zip(drafts, replies):
        completion.add_sampled(ids, logprobs, sampler.stops.ending(ids))
    return drafts


def make_batch(completions: list[Completion], args: Args, step: int = 1) -> tuple[Tensor, Batch]:
    """The rewards, [N], and a batch that has no advantages yet. Every process holds the whole rollout."""
    rewards, group, mask, logprobs = rollout_tensors(completions)
    return rewards, Batch(step, group, mask, logprobs, advantages=torch.zeros_like(mask), weights=mask / mask.sum())


def evaluate_if_due(
    step: int, run: RunFolder[Args], sampler: Sampler, prompts: list[Prompt], rewards: Rewards, tokenizer: Any
) -> None:
    if prompts and run.needs_evaluation(step):
        greedy, sampled = evaluate(step, sampler, prompts, rewards, tokenizer, run.args)
        run.log_evaluation(step, report_evaluation(step, greedy, sampled), greedy, sampled)


def evaluate(
    step: int, sampler: Sampler, prompts: list[Prompt], rewards: Rewards, tokenizer: Any, args: Args
) -> tuple[list[Completion], list[Completion]]:
    """Scores one greedy completion of each prompt, and --eval-samples sampled ones for pass@k."""
    set_seed(args.seed)
    rewards.set_progress(step, args.steps)
    rng = random.Random(args.seed)
    limit = args.eval_max_new_tokens or args.max_new_tokens
    greedy = complete(sampler, empty_groups(prompts, 1, limit, rng), 0.0)
    drafts = empty_groups(prompts, args.eval_samples, limit, rng)
    sampled = complete(sampler, drafts, args.eval_temperature or args.temperature, args.eval_top_p)
    score(greedy + sampled, rewards, tokenizer)
    return greedy, sampled


class VllmSampler:
    """A vLLM engine in this process. It wakes to the current weights, and sleeps to free the GPU."""

    def __init__(self, model: Any, stops: Stops, max_length: int, args: Args) -> None:
        import vllm

        self.model = model
        self.stops = stops
        self.max_length = max_length
        self.args = args
        on_gpu = torch.cuda.is_available()
        self.params = partial(vllm.SamplingParams, logprobs=0, ignore_eos=True, skip_special_tokens=False)
        engines = PartialState().num_processes // args.tensor_parallel_size
        options: dict[str, Any] = dict(
            dtype=str(devices.compute_dtype(args)).removeprefix("torch."),
            max_num_seqs=256 if args.prompts_per_step * args.group_size <= 256 * engines else 512,
            logprobs_mode="processed_logprobs",  # after temperature, like the trainer's
            hf_overrides={"head_dtype": "float32"},  # float32 logits, like the trainer's
            weight_transfer_config={"backend": "inproc"},
            language_model_only=True,
            distributed_executor_backend="external_launcher" if PartialState().num_processes > 1 else "uni",
            tensor_parallel_size=args.tensor_parallel_size,
            enable_lora=args.lora_rank > 0,  # merged into 16-bit weights, an adapter would be rounded away
            max_lora_rank=max(8, 2 ** (args.lora_rank - 1).bit_length()),
            gpu_memory_utilization=args.vllm_memory_fraction,
            kv_cache_memory_bytes=None if on_gpu else 2**30,
            enable_sleep_mode=on_gpu,
            enforce_eager=not on_gpu,
            use_tqdm_on_load=False,
        )
        self.engine, options = create_vllm_engine(args, max_length, options, args.vllm_kwargs)
        self.adapter_folder = TemporaryDirectory() if options["enable_lora"] else None
        self.adapter: Any = None
        self.frees_memory = options["enable_sleep_mode"]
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
        from vllm.lora.request import LoRARequest

        if self.frees_memory:
            torch.cuda.empty_cache()
            self.engine.wake_up()
        if self.adapter_folder:
            adapter_writer(self.model)(Path(self.adapter_folder.name))
            version = self.adapter.lora_int_id + 1 if self.adapter else 1  # vLLM reads each number once
            self.adapter = LoRARequest(f"version-{version}", version, self.adapter_folder.name)
        else:
            self.engine.start_weight_update()
            self.engine.update_weights({"update_info": {"weights": self.weights()}})
            self.engine.finish_weight_update()
        self.engine.reset_prefix_cache()  # it holds the old weights' keys and values
        self.awake = True

    def sleep(self) -> None:
        if self.awake and self.frees_memory:
            self.engine.sleep(level=1 if self.adapter_folder else 2)  # 1 parks the weights, and 2 drops them
        self.awake = False

    def generate(self, requests: list[Request]) -> list[Reply]:
        if not self.awake:
            self.wake()
        requests, mine = devices.pooled(requests, self.args.tensor_parallel_size)
        strings = list(self.stops.strings)
        ends = dict(stop_token_ids=self.stops.ids, stop=strings, detokenize=bool(strings))
        params = [self.params(**request.options(), **ends) for request in requests]
        prompts: list[Any] = [{"prompt_token_ids": request.ids} for request in requests]
        replies = []
        for result in self.engine.generate(prompts, params, lora_request=self.adapter, use_tqdm=False)[mine]:
            output: Any = result.outputs[0]
            logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs)]
            replies.append((list(output.token_ids), logprobs))
        return replies


# Log-probabilities ================================================================================


class Policy(nn.Module):
    """Gives the log-probs of sampled tokens. DDP and FSDP hook `forward`, so the head runs inside it too."""

    def __init__(self, model: Any, args: Args) -> None:
        super().__init__()
        self.model = model
        self.args = args
        self.chunk = args.micro_batch_tokens // 2 + 1  # the tokens whose logits exist at once
        self.plain_head = devices.on_main(lambda: has_plain_head(model))

    def forward(self, inputs: dict[str, Any], predictors: Tensor, targets: Tensor, entropy: bool = False) -> Tensor:
        """[targets], or [targets, 2] with the entropy beside each log-prob."""
        network = self.model.base_model if self.plain_head else self.model
        states = network(**inputs)[0].flatten(0, 1).index_select(0, predictors)  # [targets, hidden]
        head = partial(self.head, entropy=entropy)
        *early, last = zip(states.split(self.chunk), targets.split(self.chunk))
        # Only one chunk's logits exist at a time: backward starts with the last, and recomputes the others.
        return torch.cat([checkpoint(head, *chunk, use_reentrant=False) for chunk in early] + [head(*last)])

    def head(self, states: Tensor, targets: Tensor, entropy: bool) -> Tensor:
        head = self.model.get_output_embeddings()
        logits = devices.float32_logits(states, head) if self.plain_head else states.float()
        logits = logits if self.args.temperature == 1 else logits / self.args.temperature
        logprobs = -nn.functional.cross_entropy(logits, targets, reduction="none")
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
            sync = start + world >= len(micro_batches) or devices.is_sharded()
            with nullcontext() if sync else self.accelerator.no_sync(network):
                with devices.autocast(self.accelerator.device, self.args):
                    values = run_rows(forward, rows, completions, longest)
                yield index, values, counts

    @torch.no_grad()
    def infer(
        self, network: Any, completions: list[Completion], members: list[int] | None = None, entropy: bool = False
    ) -> Tensor:
        """The network's output for every token, [N, T], or [N, T, 2] with the entropy. Non-members get zeros."""
        members = list(range(len(completions))) if members is None else members
        shape = (len(completions), max(len(c.ids) for c in completions))
        result = torch.zeros((*shape, 2) if entropy else shape, device=self.accelerator.device)
        for index, values, counts in self.passes(network, completions, members, entropy):
            result[index] = values * counts
        return reduce(result, "sum")

    def backward(
        self,
        network: nn.Module,
        loss_of: LossFunction,
        completions: list[Completion],
        members: list[int],  # those to compute
        batch: Batch,
        minibatch: list[int] | None = None,  # they and the skipped ones
    ) -> dict[str, float]:
        """Accumulates one minibatch's gradient. Returns its loss, and each metric's mean over tokens."""
        scale = self.accelerator.num_processes * devices.loss_scale(self.args)  # processes average, and don't sum
        sums: dict[str, Any] = defaultdict(float)
        entropy = seems_to_read_entropy(loss_of, batch[:1], self.args)
        pending = members
        while pending:  # a micro-batch whose loss misses the entropy is put off, and computed again with it
            put_off = []
            for index, values, counts in self.passes(network, completions, pending, entropy):
                part = batch[index]
                if entropy:
                    values, part.entropy = values.unbind(2)
                try:
                    loss, metrics = loss_of(values, part, self.args)
                except AttributeError as error:
                    if entropy or error.name != "entropy":
                        raise
                    put_off += index.tolist() if counts else []
                    (0 * values).sum().backward()  # the other processes wait for this one's gradient
                    continue
                (loss * counts * scale).backward()
                for name, per_token in metrics.items():
                    sums[name] += (per_token.detach() * part.mask).sum() * counts
                sums["loss"] += loss.detach() * counts
            pending = gather_object(put_off)
            entropy = True
        return token_means(devices.sum_over_processes(sums), batch, members, minibatch or members)


def worth_computing(batch: Batch, args: Args, factors: tuple[str, ...] = ("advantages",)) -> list[int]:
    """Leaves out the completions that have no advantage, if every term of the loss is a multiple of it."""
    needed = torch.stack([getattr(batch, name).any(1) for name in factors]).any(0)
    if args.share_prefix and not needed.all() and is_zero_without(factors, compute_loss, batch, args):
        return needed.nonzero().flatten().tolist()
    return list(range(len(needed)))


def sharing_reach(model: Any, args: Args) -> int:
    return tree_reach(model) if args.share_prefix else 0


# Models ===========================================================================================


def start_processes() -> Accelerator:
    devices.prepare_libraries()
    patience = InitProcessGroupKwargs(backend=None, timeout=timedelta(hours=3))  # for a slow save or judge
    return Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no", kwargs_handlers=[patience])


def load_model(args: Args, trainable: bool) -> Any:
    """Trained weights are float32, since bfloat16 rounds small updates away. Eval mode turns dropout off."""
    frozen = not trainable or args.lora_rank > 0
    model = load_causal_lm(
        args,
        dtype=devices.compute_dtype(args) if frozen else torch.float32,
        device_map="meta" if devices.is_sharded() and not PartialState().is_main_process else None,  # only shapes
        use_kernels=False,  # in eval mode, the hub's kernels would be those without a backward pass
    )
    model.requires_grad_(not frozen)
    rounding.dither(model, args)
    use_fast_kernels(model)
    if trainable and args.lora_rank:
        import peft

        alpha: Any = args.lora_alpha or args.lora_rank
        lora = peft.LoraConfig(r=args.lora_rank, lora_alpha=alpha, **lora_targets(model, args.lora_experts))
        model.save_adapter = peft.get_peft_model(model, lora).save_pretrained  # it adapts `model` in place
    if args.gradient_checkpointing:
        for layer in filter(is_layer, model.modules()):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model.eval()


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, transformers.GradientCheckpointingLayer)


def distribute(network: Any, accelerator: Accelerator, args: Args) -> nn.Module:
    """Puts a network on the device: a copy in each process under DDP, or a shard under FSDP."""
    if devices.is_sharded():
        weights = devices.tensors_of(network)  # only the first process has their values
        precision = MixedPrecisionPolicy(param_dtype=devices.compute_dtype(args), reduce_dtype=torch.float32)
        for module in [*filter(is_layer, network.modules()), network]:
            fully_shard(module, mp_policy=precision, reshard_after_forward=True)
        devices.fill_shards(network, weights)
        return network
    if not any(p.requires_grad for p in network.parameters()):
        return network.to(accelerator.device)
    # A model may come with a vision tower. Text never reaches it, so DDP must not wait for its gradient.
    has_tower = any(part.config.sub_configs for part in network.children() if hasattr(part, "config"))
    accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=has_tower)
    return accelerator.prepare(network)


def load_reference(policy: nn.Module, accelerator: Accelerator, args: Args) -> nn.Module:
    """A frozen copy of the starting model. Under LoRA the policy serves, with its adapters off."""
    if args.lora_rank:
        return policy
    reference = Policy(load_model(args, trainable=False), args)
    # The policy's residual stream is float32. With a 16-bit one here, the KL would not start at 0.
    reference.model.get_input_embeddings().register_forward_hook(lambda _, ids, embeddings: embeddings.float())
    return distribute(reference, accelerator, args)


def adapters_off(model: Any, args: Args) -> Any:
    if not args.lora_rank:
        return nullcontext()
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(model, 0.0)


if __name__ == "__main__":
    import tyro

    with exit_cleanly():
        train(tyro.cli(Args))
