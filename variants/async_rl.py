"""Asynchronous RL: AReaL (arXiv 2505.24298), LlamaRL (2505.24034) and INTELLECT-2 (2505.07291).

Generators sample and a scorer scores, in processes of their own, while the trainer updates. They work --lag
steps ahead, so a rollout comes from weights that are that many steps old, and the loss has to allow for it.

The papers only bound the lag. Here it is fixed, so that timing changes no number, and --lag 0 is grpo.py.
A completion is sampled by one set of weights, where AReaL swaps them in the middle.

    python variants/async_rl.py --lag 4 --loss-aggregation token
    python variants/async_rl.py --lag 1 --loss llamarl --loss-aggregation token
    python variants/async_rl.py --lag 2 --loss intellect2 --loss-aggregation token --kl-coef 0.001
"""

import copy
import itertools
import json
import math
import os
import pickle
import random
import re
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

# The two sides share cores, so a thread that waits must sleep, and not spin. torch reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
import transformers
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState
from accelerate.utils import gather_object, reduce, set_seed
from accelerate.utils.other import get_free_port
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from utils import processes
from utils.completions import Completion, by_group, empty_groups, group_members, rollout_tensors
from utils.data import Prompt, PromptSet, Stops, load_prompts, load_tokenizer, stop_tokens
from utils.data.packing import pack, pad, run_rows, tree_reach
from utils.errors import InputError, notify
from utils.kernels import use_fast_kernels
from utils.rewards import Rewards
from utils.runs import devices, rounding
from utils.runs.checkpoints import adapter_writer, merged_weights
from utils.runs.engine import create_vllm_engine
from utils.runs.exits import AT_END, exit_cleanly, guarded
from utils.runs.flags import check_bounds, vllm_options
from utils.runs.folder import RunFolder
from utils.runs.loading import load_causal_lm, longest_sequence, lora_targets
from utils.sampling import Reply, Request, Sampler, TorchSampler
from utils.scoring import mean_over_updates, report_evaluation, rollout_metrics, score
from utils.skipping import LossFunction, is_zero_without, map_tensors, seems_to_read_entropy, token_means


@dataclass
class Args:
    """Train a language model with GRPO, on rollouts that other processes make meanwhile."""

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
    lag: int = 1  # steps by which the sampling weights trail the trainer's
    loss: Literal["areal", "llamarl", "intellect2", "uncorrected"] = "areal"  # how it allows for the lag
    max_weight: float | None = None  # the loss's cap; by default none for areal, 5 for llamarl, 4 for intellect2
    advantage_scale: Literal["group", "batch", "none"] = "group"  # whose std divides the advantage
    loss_aggregation: Literal["sequence", "token", "constant"] = "sequence"  # how token losses are averaged
    clip: float = 0.2  # a token's probability ratio is clipped to 1 +- this
    kl_coef: float = 0.0  # weight of the KL to the starting model; 0 loads no reference
    entropy_coef: float = 0.0  # weight of a bonus for the entropy over the whole vocabulary

    # Optimiser
    learning_rate: float = 1e-5  # AdamW's rate; about 1e-6 suits long runs of larger models
    update_epochs: int = 1  # passes over each rollout
    num_minibatches: int = 1  # optimiser steps in each pass
    warmup_steps: int = 0  # steps over which the rate rises linearly
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"  # how the rate then falls toward 0
    weight_decay: float = 0.0  # AdamW's decoupled weight decay
    max_grad_norm: float = 1.0  # the gradient is clipped to this norm

    # Speed and memory
    generators: int = 1  # samplers, each on --tensor-parallel-size GPUs of its own; it changes no number
    rollout_parts: int = 1  # a rollout is cut into so many batches, which the generators take in turn
    generator_device: str = "auto"  # cpu, or the generators' first GPU, such as cuda:1; auto takes the last GPUs
    generator_threads: int | None = None  # each one's CPU threads; by default half of torch's, or all at --lag 0
    trainer_threads: int | None = None  # each trainer process's CPU threads; by default all of torch's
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
        least = {"group_size": 2, "clip": 0, "lag": 0, "max_weight": 1}
        counts = ("generators", "rollout_parts", "generator_threads", "trainer_threads")
        check_bounds(self, least | dict.fromkeys(counts, 1), most=dict.fromkeys(["lag", *counts], 512))
        if self.generators > self.rollout_parts * (self.lag + 1):
            raise InputError(f"some generators would never have work. Add --rollout-parts {self.generators}.")
        if self.max_weight and self.loss == "uncorrected":
            raise InputError("--loss uncorrected has no weight to cap. Leave --max-weight out.")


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
    old_logprobs: Tensor | None = None  # as the trainer takes the rollout; None until the weights change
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
        advantages = advantages / (std + 1e-6)
    # Equal rewards must give exactly 0: dividing by a tiny std would magnify their mean's rounding error.
    varies = (groups != groups[:, :1]).any(1, keepdim=True)
    return (advantages * varies).view(-1, 1) * batch.mask


def clipped_loss(ratio: Tensor, advantages: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """PPO's loss for each token, and whether the clip has taken its gradient."""
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - args.clip, 1 + args.clip)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def compute_loss(logprobs: Tensor, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the loss, and per-token metrics. `logprobs`, [N, T], has the gradient."""
    old_logprobs = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
    ratio = (logprobs - old_logprobs).exp()  # how far this step's updates have moved a token
    mismatch = old_logprobs - batch.sampler_logprobs  # and how far the --lag steps before it had
    weight = mismatch.exp()
    cap = args.max_weight or {"llamarl": 5, "intellect2": 4}.get(args.loss, math.inf)
    if args.loss == "areal":  # clip around the trainer's own weights, and weigh for the lag apart
        losses, held = clipped_loss(ratio, batch.advantages, args)
        losses = losses * weight.clamp(max=cap)
    elif args.loss == "llamarl":  # one capped weight for both, so that every token keeps a gradient
        weight = weight * ratio.detach()
        held = weight > cap
        losses = -weight.clamp(max=cap) * batch.advantages * logprobs
    elif args.loss == "intellect2":  # no weight for the lag, but a second clip, for punished tokens
        losses, held = clipped_loss(ratio.clamp(max=cap), batch.advantages, args)
        held |= (ratio > cap) & (batch.advantages < 0)
    else:  # clip around the stale weights that sampled
        losses, held = clipped_loss(ratio * weight, batch.advantages, args)
    metrics = {"clip_fraction": held, "sampler_logprob_gap": mismatch.abs()}
    if args.kl_coef:
        log_ratio = (batch.ref_logprobs - logprobs).clamp(max=20)  # keeps exp, and its gradient, finite
        metrics["kl"] = log_ratio.exp() - 1 - log_ratio  # the k3 estimator
        losses = losses + args.kl_coef * metrics["kl"]
    if args.entropy_coef:
        losses = losses - args.entropy_coef * batch.entropy
    return (losses * batch.weights).sum(), metrics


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


# The other processes ==============================================================================

Times = dict[str, float]


class Generator:
    """Samples with a model of its own. Its process has one thread, which builds the engine and makes every call."""

    @guarded()
    def __init__(self, args: Args, max_length: int) -> None:
        self.device = start_processes().device
        sampler_class = VllmSampler if devices.uses_vllm(args) else TorchSampler
        self.model = load_model(args, trainable=True)
        if sampler_class is TorchSampler:  # vLLM has a copy of its own on the GPU
            self.model.to(self.device)
        # An engine that gave its memory back, on a GPU that it shares, might not get it again.
        args = replace(args, vllm_kwargs=json.dumps(vllm_options(args.vllm_kwargs) | {"enable_sleep_mode": False}))
        stops = stop_tokens(self.model, load_tokenizer(args), args.stop)
        self.sampler = sampler_class(self.model, stops, max_length, args)
        self.weights: Path | None = None
        self.idle_since = time.perf_counter()

    def describe(self) -> str:
        return f"{type(self.sampler).__name__} on {self.device.type}"

    @guarded()
    def sample(self, weights: Path, drafts: list[Completion], *settings: float) -> tuple[list[Completion], Times]:
        """Completes the drafts that are empty, at the temperature and the top-p of `settings`."""
        started = time.perf_counter()
        if weights != self.weights:
            self.weights = weights
            self.sampler.sleep()  # it takes the model's weights when it next generates
            parameters = dict(self.model.named_parameters())
            for name, weight in torch.load(weights, mmap=True).items():
                parameters[name].detach().copy_(weight)
        complete(self.sampler, [c for c in drafts if not c.ids], *settings)
        times = {"time/generator_wait": started - self.idle_since, "time/generate": time.perf_counter() - started}
        self.idle_since = time.perf_counter()
        return drafts, times


class Scorer:
    """Holds the rewards. There is one, however many generators there are, so it sees each rollout whole."""

    def __init__(self, args: Args, prompts: list[Prompt]) -> None:
        start_processes()
        self.tokenizer = load_tokenizer(args)
        self.rewards = Rewards(args.reward, args.reward_weights, prompts, *devices.placement(args))
        self.steps = args.steps

    def check(self) -> None:
        """A first call, which raises if the rewards are refused."""

    def score(self, completions: list[Completion], steps_done: int, seed: int) -> tuple[list[Completion], Times]:
        started = time.perf_counter()
        set_seed(seed)
        self.rewards.set_progress(steps_done, self.steps)
        score(completions, self.rewards, self.tokenizer)
        return completions, {"time/score": time.perf_counter() - started}


@dataclass
class Rollout:
    completions: list[Completion]
    seed: int  # for rewards and losses that draw random numbers
    rng: random.Random  # the step's, with which the trainer goes on to shuffle
    times: Times = field(default_factory=dict)


def empty_rollout(step: int, prompts: PromptSet, args: Args) -> Rollout:
    rng = random.Random(f"{args.seed} {step}")  # the same after a resume
    seed = rng.getrandbits(31)
    chosen = prompts.take((step - 1) * args.prompts_per_step, args.prompts_per_step)
    return Rollout(empty_groups(chosen, args.group_size, args.max_new_tokens, rng), seed, rng)


class Pipeline:
    """The trainer's side. It orders rollouts, each with the weights as they are then, and takes them later.

    A failure is raised only when its rollout is taken, so the steps before it are still trained and saved.
    Of the trainer's processes, only the main one has children. All of them make the same calls.
    """

    def __init__(self, prompts: list[Prompt], max_length: int, args: Args) -> None:
        self.args = args
        self.is_main = PartialState().is_main_process
        self.folder = Path(AT_END.enter_context(TemporaryDirectory(prefix="plainrl-", ignore_cleanup_errors=True)))
        self.weights = self.folder  # the file of the newest weights, once there is one
        self.sampling: deque[list[Future[Any]]] = deque()  # the parts of each rollout that is not yet taken
        self.scoring: deque[Future[Rollout]] = deque()
        self.description = devices.on_main(lambda: self.start(prompts, max_length))

    def hand_over(self, model: Any, steps_done: int) -> None:
        """Writes the trained weights to a file, for the orders that follow."""
        file = self.folder / f"weights-{steps_done}.pt"
        if file == self.weights:
            return
        self.weights = file
        file.with_stem(f"weights-{steps_done - self.args.lag - 1}").unlink(missing_ok=True)  # its rollout is taken
        device = "cpu" if self.is_main else "meta"
        weights = {n: devices.whole(p).detach().to(device) for n, p in model.named_parameters() if p.requires_grad}
        devices.on_main(lambda: write_weights(weights, file))

    def order(self, step: int, rollout: Rollout) -> None:
        if self.is_main:
            parts = self.request(rollout.completions, self.args.temperature)
            self.sampling.append(parts)
            if step <= self.args.steps:  # a later rollout is only for the checkpoint
                self.scoring.append(self.scorer.thread.submit(self.score, rollout, parts, step - 1))

    def take(self) -> Rollout:
        if self.is_main:
            self.sampling.popleft()
        return devices.on_main(lambda: self.scoring.popleft().result())

    def pending(self) -> list[list[tuple[Tensor, Tensor]]]:
        """The tokens and log-probs of the rollouts ahead. A resume lacks the weights to sample them again."""
        try:
            rollouts = [self.collect(parts)[0] for parts in self.sampling]
        except InputError:  # a checkpoint without them is better than none
            rollouts = []
        saved = [[(torch.tensor(c.ids), torch.tensor(c.logprobs, dtype=torch.float64)) for c in r] for r in rollouts]
        return devices.on_main(lambda: saved)

    def evaluate(self, step: int, prompts: list[Prompt]) -> tuple[list[Completion], list[Completion]]:
        """Scores one greedy completion of each prompt, and --eval-samples sampled ones for pass@k."""
        args = self.args
        rng = random.Random(args.seed)
        limit = args.eval_max_new_tokens or args.max_new_tokens

        def run() -> list[Completion]:
            parts = self.request(empty_groups(prompts, 1, limit, rng), 0.0)
            drafts = empty_groups(prompts, args.eval_samples, limit, rng)
            parts += self.request(drafts, args.eval_temperature or args.temperature, args.eval_top_p)
            return self.scorer.thread.submit(self.score, Rollout([], args.seed, rng), parts, step).result().completions

        completions = devices.on_main(run)
        return completions[: len(prompts)], completions[len(prompts) :]

    # Only the main process gets here.

    def start(self, prompts: list[Prompt], max_length: int) -> str:
        args = self.args
        share = max(1, torch.get_num_threads() // 2) if args.lag else torch.get_num_threads()
        remote = partial(Remote, threads=args.generator_threads or share, scratch=self.folder)
        places = generator_places(args.generator_device, args.generators, args.tensor_parallel_size)
        first_gpus = {"CUDA_VISIBLE_DEVICES": places[0][0]["CUDA_VISIBLE_DEVICES"]}
        self.scorer = remote(Scorer, (args, prompts), first_gpus)
        generators = [[remote(Generator, (args, max_length), place) for place in its] for its in places]
        self.in_turn = itertools.cycle(generators)
        self.scorer.call("check")  # before any weights load
        return results([process.submit("describe") for generator in generators for process in generator])[0]

    def request(self, drafts: list[Completion], *settings: float) -> list[Future[Any]]:
        """The parts do not depend on the number of generators, so neither does any rounding."""
        ends = [len(drafts) * i // self.args.rollout_parts for i in range(self.args.rollout_parts + 1)]
        parts = [drafts[start:end] for start, end in itertools.pairwise(ends) if start < end]
        return [one.submit("sample", self.weights, part, *settings) for part in parts for one in next(self.in_turn)]

    def collect(self, parts: list[Future[Any]]) -> tuple[list[Completion], Times]:
        answers = results(parts)[:: self.args.tensor_parallel_size]  # a generator's processes all answer alike
        times = {name: sum(its[name] for _, its in answers) for name in answers[0][1]}
        return [c for completions, _ in answers for c in completions], times

    def score(self, rollout: Rollout, parts: list[Future[Any]], steps_done: int) -> Rollout:
        """Runs in the scorer's thread, while the trainer goes on."""
        completions, sampling_times = self.collect(parts)
        completions, scoring_times = self.scorer.call("score", completions, steps_done, rollout.seed)
        return replace(rollout, completions=completions, times=sampling_times | scoring_times)


def write_weights(weights: dict[str, Tensor], file: Path) -> None:
    try:
        torch.save(weights, file)
    except (OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"writing to {file.parent} failed ({reason}). Set TMPDIR to a larger disk.") from None


# Training =========================================================================================


@guarded()
def train(args: Args) -> Path:
    """Runs the whole algorithm and returns the run's folder."""
    accelerator = start_processes()
    run = RunFolder(args, Path(__file__))
    args = run.args  # a copy, which the loop may change

    # The task, and the processes that sample and score it. Bad input is refused before any weights load.
    tokenizer = load_tokenizer(args)
    train_prompts, eval_prompts = load_prompts(args, tokenizer, run.data)
    all_prompts = [*train_prompts, *eval_prompts]
    pipeline = Pipeline(all_prompts, longest_sequence([prompt.ids for prompt in all_prompts], args), args)
    if args.trainer_threads:
        torch.set_num_threads(args.trainer_threads)

    # The networks and their optimiser.
    set_seed(args.seed)
    model = load_model(args, trainable=True)
    policy = distribute(Policy(model, args), accelerator, args)
    reference = load_reference(policy, accelerator, args) if args.kl_coef else None
    groups = [{"params": [p for p in policy.parameters() if p.requires_grad], "peak_lr": args.learning_rate}]
    optimizer = torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True)
    batcher = MicroBatcher(accelerator, args, sharing_reach(model, args))

    def evaluate_step(step: int) -> None:
        if eval_prompts and run.needs_evaluation(step):
            pipeline.hand_over(model, step)
            greedy, sampled = pipeline.evaluate(step, eval_prompts)
            run.log_evaluation(step, report_evaluation(step, greedy, sampled), greedy, sampled)

    # A resume brings back the steps that are done, and the rollouts that were sampled ahead of them.
    steps_done, _ = run.start(model, tokenizer, optimizer, sampler=pipeline.description)
    evaluate_step(steps_done)
    pipeline.hand_over(model, steps_done)
    stops = stop_tokens(model, tokenizer, args.stop)
    ordered = steps_done  # the last step whose rollout is ordered
    for ordered, saved in enumerate(run.state.get("pending", []), steps_done + 1):
        rollout = empty_rollout(ordered, train_prompts, args)
        for c, (ids, logprobs) in zip(rollout.completions, saved):
            c.add_sampled(ids.tolist(), logprobs.tolist(), stops.ending(ids.tolist()))
        pipeline.order(ordered, rollout)
    if ordered == steps_done:  # with no rollouts ahead, the lag grows again from 0
        run.state["oldest_weights"] = steps_done

    for step in run.steps(steps_done):
        # 1. Order the rollout that is --lag steps ahead, and take this step's, which older weights sampled.
        # A checkpoint needs those beyond the last step too, so that the run can be made longer.
        furthest = step + args.lag if args.save_every else min(step + args.lag, args.steps)
        while ordered < furthest:
            ordered += 1
            pipeline.hand_over(model, step - 1)
            pipeline.order(ordered, empty_rollout(ordered, train_prompts, args))
        run.lap("send")
        rollout = pipeline.take()
        run.lap("trainer_wait")
        completions = rollout.completions
        rng = rollout.rng
        set_seed(rollout.seed, device_specific=True)
        metrics = rollout_metrics(completions) | rollout.times
        metrics["lag"] = min(args.lag, step - 1 - run.state.get("oldest_weights", 0))

        # 2. Turn the scores into advantages.
        scores, batch = make_batch(completions, args, step)
        if args.kl_coef:
            with adapters_off(model, args):
                batch.ref_logprobs = batcher.infer(reference, completions)
        batch.advantages = compute_advantages(scores, batch, args)

        # 3. Take one optimiser step for each minibatch. Completions that have no gradient are skipped.
        schedule = list(minibatches(completions, set(worth_computing(batch, args)), rng, args))
        if len(schedule) > 1 and batch.old_logprobs is None:  # the first update will change the weights
            computed = sorted({i for _, kept in schedule for i in kept})
            batch.old_logprobs = batcher.infer(policy, completions, computed)
        updates = []
        for minibatch, kept in schedule:
            batch.weights[minibatch] = loss_weights(batch.mask[minibatch], args)
            update = batcher.backward(policy, compute_loss, completions, kept, batch, minibatch)
            update["grad_norm"] = optimizer_step(optimizer, update, step, args)
            updates.append(update)
        run.lap("update")

        # 4. Log, save and evaluate. The save comes first, so that a failed evaluation costs no training.
        metrics |= mean_over_updates(updates)
        if metrics["lag"]:  # only with equal weights is the gap a check on the sampler
            metrics["stale_logprob_gap"] = metrics.pop("sampler_logprob_gap")
        metrics["zero_advantage_fraction"] = 1 - batch.advantages.any(1).float().mean().item()
        mean_advantages = batch.advantages.sum(1) / batch.mask.sum(1).clamp(min=1)
        run.log(step, metrics, completions, mean_advantages.tolist())
        if run.needs_save(step):
            run.state["pending"] = pipeline.pending() if args.save_every else []
        run.save_if_due(step, step * args.prompts_per_step)
        evaluate_step(step)

    return run.finish()


# Starting those processes, each on its own GPUs ===================================================

# The variables by which a launcher tells a process that it is one of several.
LAUNCHER = re.compile(r"RANK$|WORLD_SIZE$|^(PMI|MASTER|TORCHELASTIC|ACCELERATE|FSDP)_")

Place = dict[str, str]  # the variables that tell a process its GPUs, and its rank if it is one of a group


class Remote:
    """Makes `kind(*arguments)` in a child at the first call. The child ends with the run.

    If this process is killed, the child deletes the folder `scratch`.
    """

    def __init__(self, kind: type, arguments: tuple[Any, ...], place: Place, threads: int, scratch: Path) -> None:
        self.name = kind.__name__.lower()
        variables = {name: value for name, value in os.environ.items() if not LAUNCHER.search(name)}
        try:
            self.child = processes.spawn(serve, kind, arguments, threads, scratch, variables=variables | place)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            remedy = "Give rewards as FILE.py:FUNCTION."
            raise InputError(f"the flags can't be sent to the {self.name}'s process ({error}). {remedy}") from None
        self.thread = ThreadPoolExecutor(1)  # it waits for the child, so the calls keep their order
        AT_END.callback(self.child.stop)
        AT_END.callback(self.thread.shutdown, wait=False)  # calls still queued fail; cancelled, they would wake no one

    def call(self, method: str, *arguments: object) -> Any:
        self.child.send((method, arguments))
        try:
            return self.child.receive()
        except ChildProcessError as error:
            raise InputError(f"the {self.name} failed: {error}") from None

    def submit(self, method: str, *arguments: object) -> Future[Any]:
        """Like `call`, but it returns at once."""
        return self.thread.submit(self.call, method, *arguments)


def results(calls: list[Future[Any]]) -> list[Any]:
    """Raises at the first failure, since the others may be waiting for the process that failed."""
    for call in as_completed(calls):
        call.result()
    return [call.result() for call in calls]


def serve(parent: processes.Link, kind: type, arguments: tuple[Any, ...], threads: int, scratch: Path) -> None:
    """A call that fails does not end the process, so the calls after it are still answered."""
    processes.SCRATCH_FOLDERS.append(scratch)
    processes.end_with_parent()
    torch.set_num_threads(threads)
    tqdm.set_lock(threading.RLock())  # its usual lock is shared between processes, and a kill would leave it held
    instance = None
    for method, values in parent:
        with processes.reporting_errors(parent):
            instance = instance or kind(*arguments)
            result = getattr(instance, method)(*values)
            sys.stdout.flush()
            parent.send(result)
    processes.end()


def generator_places(device: str, count: int, size: int) -> list[list[Place]]:
    """A place for each of the `size` processes of each generator. The trainer has the first GPUs."""
    gpus = choose_gpus(device, count * size)
    generators = []
    for number in range(count):
        shared = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[number * size :][:size])}
        ranks: list[Place] = [{}]
        if size > 1:
            shared |= dict(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
            shared |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(get_free_port()))
            ranks = [dict(RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(size)]
        generators.append([shared | rank for rank in ranks])
    return generators


def choose_gpus(device: str, needed: int) -> list[str]:
    """So many neighbouring GPUs from `device` on, by their names in CUDA_VISIBLE_DEVICES. `auto` takes the last."""
    count = torch.cuda.device_count()
    choices = ["auto", "cpu", *(f"cuda:{index}" for index in range(count))]
    if device not in choices:
        raise InputError(f"--generator-device is {device}; on this machine, choose from: {', '.join(choices)}.")
    if device == "cpu" or not count:
        return []
    first = max(0, count - needed) if device == "auto" else int(device.removeprefix("cuda:"))
    if first + needed > count:
        cause = f"the generators need {needed} GPUs, and there are {count - first} from cuda:{first} on"
        raise InputError(f"{cause}. Lower --generators or --tensor-parallel-size.")
    if first < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        notify(f"note: a generator shares cuda:{first} with the trainer. A GPU of its own would be faster.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return [name.strip() for name in visible.split(",")[first : first + needed]]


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
