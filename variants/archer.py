"""ArCHer: off-policy actor-critic over turns (arXiv 2402.19446).

Episodes run as in multi_turn.py, and their transitions (s, u, r, s') go into a replay buffer. A critic has two pairs
of Q(s, u) and V(s), and a target network with a Polyak update of 0.1 after each step. In each pair, Q regresses on
r + gamma * V_target(s'), or on r after the last turn. V regresses on Q_target(s, u~), where u~ is resampled from the
current policy. The policy trains only on such resampled actions, with A = min Q(s, u~) - min V(s).

Our choices: the critic is a copy of the policy's backbone, where the authors' is a RoBERTa. The policy's 3 steps
share one sample of actions, so the loss is clipped; theirs resample for each. The defaults suit a laptop, and the
second command has their numbers of episodes and steps. With the lab's default flags, it does not learn `doors`.

    python variants/archer.py --environment guessing-game
    python variants/archer.py --prompts-per-step 128 --group-size 1 --critic-steps 50 --critic-warmup-steps 20
"""

import copy
import itertools
import math
import random
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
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
from utils.completions import Completion, build_rollout_tensors, create_demonstration, get_group_indices
from utils.distributed import all_reduce_metrics, gather_tensor_parallel_requests, get_rank_slice
from utils.episode_runner import EpisodeRunner, compute_episode_metrics
from utils.episodes import Tasks, load_environment, resolve_task_flags
from utils.metrics import average_updates, can_skip_completions, compute_token_means, sum_over_tokens
from utils.models import get_lora_targets, get_model_source, has_linear_lm_head, is_decoder_layer
from utils.packing import TokenOutputs, can_share_prefixes
from utils.rewards import Rewards
from utils.sampler import CudaGraphSampler, GenerationOutput, GenerationRequest, Sampler, TorchSampler
from utils.segments import Episode, penalize_failed_episodes
from utils.tokenization import StopCriteria, build_stop_criteria, load_tokenizer


@dataclass
class Args:
    """Train a language model with ArCHer."""

    # Task
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id or directory of a causal language model
    trust_remote_code: bool = False  # run the code that comes with the model
    environment: str | None = None  # calculator (the default), guessing-game, doors, python, search or file.py[:Class]
    tools: tuple[str, ...] = ()  # files whose public functions are tools, or the URLs of MCP servers
    agent: str | None = None  # file.py:function, your own loop, which calls an OpenAI-compatible endpoint
    corpus: str | None = None  # for search: a JSONL file of passages, each with `contents`
    environment_variables: tuple[str, ...] = ()  # names of those that --environment inherits, such as an API key
    tool_timeout: float = 10.0  # seconds for one call of the environment, excluding waits for a CPU core
    startup_timeout: float = 120.0  # seconds until an episode's first model call, with --tools or --agent
    parallel_episodes: int = 64  # concurrent episodes, over all processes; bounds their memory
    dataset: tuple[str, ...] = ()  # built-in tasks, files or hub ids (id:config:split)
    dataset_weights: tuple[float, ...] = ()  # each dataset's fraction of the prompts; by size if empty
    eval_dataset: tuple[str, ...] = ()  # what to evaluate on; a held-out part of --dataset if empty
    prompt_column: str | None = None  # the prompt's column, if it is not detected
    answer_column: str | None = None  # the answer's column, if it is not detected
    prompt_template: str | None = None  # builds the prompt from several columns, as in '{Body} {Question}'
    system_prompt: str | None = None  # a system message for every prompt
    chat_template: str | None = None  # a Jinja file that replaces the model's template, or none
    chat_template_kwargs: str = ""  # arguments for the chat template, as JSON
    reward: tuple[str, ...] = ()  # these score the last turn, in addition to the environment's reward
    reward_weights: tuple[float, ...] = ()  # each reward's weight in the sum; all 1 if empty

    # Sampling
    steps: int = 30  # rollouts to train on; 0 only evaluates
    prompts_per_step: int = 4  # prompts in a rollout, over all processes
    group_size: int = 6  # completions for each prompt
    max_prompt_tokens: int = 0  # a longer first prompt fails; 0 is 4096, or 512 in the built-in games
    max_new_tokens: int = 0  # longer turns are truncated; 0 is 512, or 20 in the built-in games
    max_turns: int = 0  # an episode's turn limit; 0 is 3, 12 for doors, or 10 with --tools or --agent
    max_episode_tokens: int = 0  # context beyond the first prompt; 0 is 4096, or 256 in the built-in games
    early_max_turns: tuple[int, ...] = ()  # a schedule of smaller turn limits for the start of training
    horizon_steps: int = 100  # steps for each limit of --early-max-turns
    stop: tuple[str, ...] = ()  # strings that end a completion, such as '</answer>'
    temperature: float = 1.0  # for sampling, and for every log-prob
    seed: int = 1  # fixes the prompts' order and the samples

    # Algorithm
    gamma: float = 0.95  # the discount factor per turn
    replayed_turns: int = 24  # transitions per critic step, and for all policy steps together
    critic_steps: int = 4  # the critic's optimiser steps after each rollout
    critic_warmup_steps: int = 0  # initial steps in which only the critic is trained
    critic_learning_rate: float = 1e-4  # the critic's learning rate
    mask_void_turns: bool = True  # info["void"] ends an episode, and excludes it from the loss
    loss_aggregation: Literal["sequence", "token", "constant"] = "constant"  # how token losses are averaged
    clip: float = 0.1  # a token's probability ratio is clipped to between 1 / (1 + this) and 1 + this
    kl_coef: float = 0.0  # weight of the KL to the starting model; 0 loads no reference
    entropy_coef: float = 0.0  # weight of a bonus for the entropy over the vocabulary

    # Optimiser
    learning_rate: float = 1e-5  # AdamW's learning rate; about 1e-6 suits long runs of larger models
    update_epochs: int = 1  # epochs over each rollout
    num_minibatches: int = 3  # optimiser steps in each epoch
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
        resolve_task_flags(self)
        max_turn_tokens = max(self.max_new_tokens, self.eval_max_new_tokens or 0)
        minimum: dict[str, float] = {"group_size": 1, "clip": 0, "gamma": 0, "critic_learning_rate": 0}
        minimum |= {"replayed_turns": 1, "critic_steps": 1, "critic_warmup_steps": 0}
        minimum |= {"max_turns": 1, "max_episode_tokens": max_turn_tokens, "parallel_episodes": 1, "horizon_steps": 1}
        minimum |= {"tool_timeout": 0.01, "startup_timeout": 0.01}
        validate_args(self, minimum, maximum={"gamma": 1})
        if not all(1 <= limit <= self.max_turns for limit in self.early_max_turns):
            raise InputError(f"each of --early-max-turns must be from 1 to --max-turns, which is {self.max_turns}.")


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
    returns: Tensor = field(init=False, repr=False)  # the critic's regression target
    ref_logprobs: Tensor = field(init=False, repr=False)  # under the starting model; only with --kl-coef
    entropy: Tensor = field(init=False, repr=False)  # over the vocabulary; only if `needs_entropy`

    def __getitem__(self, index: Tensor | slice) -> Batch:
        return packing.map_tensors(self, lambda tensor: tensor[index])


Q_HEADS = (0, 1)  # the critic's outputs that give Q, one for each pair
V_HEADS = (2, 3)


def iterate_transitions(e: Episode) -> Iterator[dict[str, Any]]:
    """Yield each turn as a dict. `state`, `acted` and `next_state` are all the token ids up to s, u and s'."""
    states = [e.get_context(k) for k in range(len(e.turns))]
    for turn, state, next_state in itertools.zip_longest(e.turns, states, states[1:]):
        acted = state + e.ids[slice(*turn.span)]
        yield dict(state=state, acted=acted, next_state=next_state or acted, reward=turn.reward, done=not next_state)


def resample_actions(turns: list[dict[str, Any]], sampler: Sampler, rng: random.Random, args: Args) -> list[Completion]:
    requests = [
        GenerationRequest(turn["state"], rng.getrandbits(62), args.max_new_tokens, args.temperature) for turn in turns
    ]
    outputs = gather_object(sampler.generate(get_rank_slice(requests)))
    prompts = [Prompt(turn["state"], {}, "") for turn in turns]
    return [Completion(prompts[i], i, ids=ids, logprobs=logprobs) for i, (ids, logprobs) in enumerate(outputs)]


def create_queries(sequences: list[list[int]], heads: tuple[int, int]) -> list[Completion]:
    """A query's prompt is the critic's input, and its single token is the index of the head to read."""
    return [create_demonstration(Prompt(ids, {}, ""), [head]) for ids in sequences for head in heads]


def compute_advantages(actions: list[Completion], critic: nn.Module, batcher: MicroBatcher) -> Tensor:
    """min Q(s, u~) - min V(s), [N, 1]"""
    queries = create_queries([c.prompt.ids + c.ids for c in actions], Q_HEADS)
    queries += create_queries([c.prompt.ids for c in actions], V_HEADS)
    q, v = batcher.infer(critic, queries).view(2, -1, 2).amin(2, keepdim=True)
    return q - v


def make_critic_batch(
    turns: list[dict[str, Any]], actions: list[Completion], target: nn.Module, batcher: MicroBatcher, args: Args
) -> tuple[list[Completion], Batch]:
    """Return the queries for Q(s, u) and V(s), and a batch with their regression targets."""
    target_queries = create_queries([turn["next_state"] for turn in turns], V_HEADS)
    target_queries += create_queries([c.prompt.ids + c.ids for c in actions], Q_HEADS)
    next_v, resampled_q = batcher.infer(target, target_queries).view(2, -1, 2)  # each is [turns, pairs]
    rewards, done = (next_v.new_tensor([[turn[name]] for turn in turns]) for name in ("reward", "done"))
    queries = create_queries([turn["acted"] for turn in turns], Q_HEADS)
    queries += create_queries([turn["state"] for turn in turns], V_HEADS)
    _, batch = make_batch(queries, args)
    batch.returns = torch.cat([rewards + args.gamma * (1 - done) * next_v, resampled_q]).view(-1, 1)
    return queries, batch


@torch.no_grad()
def update_target(target_parameters: list[Tensor], parameters: list[nn.Parameter], tau: float) -> None:
    for target_parameter, weight in zip(target_parameters, parameters):
        target_parameter.mul_(1 - tau).add_(weight, alpha=tau)


def compute_value_loss(values: Tensor, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Half the squared error of the queries' values, [N, 1]."""
    return ((values - batch.returns) ** 2 / 2 * batch.weights).sum(), {}


class Critic(nn.Module):
    """Return, for each query, the output of the head that it selects."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone = model.base_model
        self.head = nn.Linear(model.get_output_embeddings().in_features, 4, bias=False)
        nn.init.normal_(self.head.weight, std=1e-3)  # identically initialised heads would stay identical

    def forward(self, inputs: dict[str, Any], logit_indices: Tensor, targets: Tensor) -> TokenOutputs:
        states = self.backbone(**inputs)[0].flatten(0, 1).index_select(0, logit_indices)
        return TokenOutputs(self.head(states).gather(1, targets[:, None])[:, 0].float())


def get_max_turns(step: int, args: Args) -> int:
    """The turn limit of this step's episodes."""
    stage = (step - 1) // args.horizon_steps
    return args.early_max_turns[stage] if stage < len(args.early_max_turns) else args.max_turns


def compute_loss(logprobs: Tensor, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the loss, and per-token metrics. `logprobs`, [N, T], has the gradient."""
    old_logprobs = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
    ratio = (logprobs - old_logprobs).exp()
    unclipped = -batch.advantages * ratio
    clipped = -batch.advantages * ratio.clamp(1 / (1 + args.clip), 1 + args.clip)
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


def loss_weights(mask: Tensor, args: Args) -> Tensor:
    """Each token's weight in a minibatch's loss. They are fixed before the split into micro-batches."""
    lengths = mask.sum(1, keepdim=True)  # [N, 1]
    count = (lengths > 0).sum()
    denominators = {
        "sequence": count * lengths,  # a mean over each completion, then over completions
        "token": lengths.sum(),  # one mean over all tokens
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
    tasks = Tasks(args, tokenizer, run.data)
    env = load_environment(args, tokenizer, tasks)
    rewards = (
        Rewards(env.reward_specs, env.reward_weights, tasks.prompts, args.precision) if env.needs_rewards else None
    )
    max_length = args.max_prompt_tokens + args.max_episode_tokens
    get_model_source(args).validate_length(max_length, "--max-episode-tokens")

    # The networks, their optimiser and the sampler.
    set_seed(args.seed)
    model = load_model(args, trainable=True)
    policy = prepare_model(Policy(model, args), accelerator, args)
    reference = load_reference(policy, accelerator, args) if args.kl_coef else None
    param_groups = [{"params": [p for p in policy.parameters() if p.requires_grad], "peak_lr": args.learning_rate}]
    critic = prepare_model(Critic(load_model(args, trainable=True)), accelerator, args)
    critic_parameters = [p for p in critic.parameters() if p.requires_grad]
    param_groups.append({"params": critic_parameters, "peak_lr": args.critic_learning_rate})
    target: nn.Module = Critic(load_model(args, trainable=True))
    is_trained = [p.requires_grad for p in target.parameters()]
    target = prepare_model(target.requires_grad_(False), accelerator, args)
    target_parameters: list[Tensor] = list(itertools.compress(target.parameters(), is_trained))
    update_target(target_parameters, critic_parameters, tau=1)
    optimizer = torch.optim.AdamW(param_groups, weight_decay=args.weight_decay, fused=True)
    batcher = MicroBatcher(accelerator, args, can_share_prefixes(model, args))
    sampler = sampler_class(model, build_stop_criteria(model, tokenizer, args.stop), max_length, args)
    optimizer.register_step_post_hook(lambda *_: sampler.invalidate_weights())
    runner = EpisodeRunner(sampler, env, rewards, args)

    # A resume restores the number of completed steps, and the position in the stream of prompts.
    steps_done, position = run.start(model, tokenizer, optimizer, target_parameters, sampler=sampler_class.__name__)
    replay = run.state.setdefault("replay", deque(maxlen=100_000))
    runner.evaluate_if_due(steps_done, run, tasks.held_out)
    for step in run.iterate_steps(steps_done):
        rng = random.Random(f"{args.seed} {step}")  # the same in every process, and after a resume
        set_seed(rng.getrandbits(31), device_specific=True)  # for rewards that draw random numbers
        if rewards:
            rewards.set_progress(step - 1, args.steps)

        # 1. Run a group of episodes for each task.
        step_tasks = [tasks.get_task(position + i) for i in range(args.prompts_per_step)]
        position += len(step_tasks)
        step_args = copy.copy(args)
        step_args.max_turns = get_max_turns(step, args)
        episodes: list[Any] = replace(runner, args=step_args).run_episodes(step_tasks, args.group_size, rng)
        env.truncation_monitor.check(episodes, step_args, is_before_training=step == 1)
        run.record_time("generate")
        penalize_failed_episodes(episodes)
        metrics = compute_episode_metrics(episodes)
        run.record_time("score")
        replay.extend(turn for e in episodes if not e.masked for turn in iterate_transitions(e))
        buffer = list(replay or iterate_transitions(episodes[0]))  # `replay` is empty only if all episodes were masked
        turns = rng.choices(buffer, k=(args.critic_steps + 1) * args.replayed_turns)  # the last chunk: the policy's
        actions = resample_actions(turns, sampler, rng, args)
        sampler.sleep()
        run.record_time("generate")

        # 2. Train the critic on replayed turns. Then compute the advantages of resampled actions.
        for k in range(args.critic_steps):
            chunk = slice(k * args.replayed_turns, (k + 1) * args.replayed_turns)
            queries, batch = make_critic_batch(turns[chunk], actions[chunk], target, batcher, args)
            update = batcher.backward(critic, compute_value_loss, queries, list(range(len(queries))), batch)
            optimizer_step(optimizer, update, step, args)
            update_target(target_parameters, critic_parameters, tau=0.1)
        metrics["value_loss"] = update["loss"]  # of the critic's last step
        completions = actions[-args.replayed_turns :]
        _, batch = make_batch(completions, args, step)
        if args.kl_coef:
            with disable_adapters(model, args):
                batch.ref_logprobs = batcher.infer(reference, completions)
        batch.advantages = compute_advantages(completions, critic, batcher) * batch.mask

        # 3. Take one optimiser step for each minibatch. Completions that have no gradient are skipped.
        schedule = list(iterate_minibatches(completions, set(select_active_indices(batch, args)), rng, args))
        if len(schedule) > 1 and batch.old_logprobs is None:  # the first update will change the weights
            indices = sorted({i for _, active_indices in schedule for i in active_indices})
            batch.old_logprobs = batcher.infer(policy, completions, indices)
        updates = []
        for minibatch, active_indices in schedule if step > args.critic_warmup_steps else []:
            batch.weights[minibatch] = loss_weights(batch.mask[minibatch], args)
            update = batcher.backward(policy, compute_loss, completions, active_indices, batch, minibatch)
            update["grad_norm"] = optimizer_step(optimizer, update, step, args)
            updates.append(update)
        run.record_time("update")

        # 4. Log, save and evaluate. The save comes first, so that a failed evaluation costs no training.
        advantages = [0.0] * len(episodes)  # episodes are logged, but only resampled actions have a loss
        run.log(step, metrics | average_updates(updates), episodes, advantages)
        run.save_if_due(step, position)
        runner.evaluate_if_due(step, run, tasks.held_out)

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


def make_batch(completions: list[Completion], args: Args, step: int = 1) -> tuple[Tensor, Batch]:
    """Return the rewards, [N], and a batch with zero advantages. Every process holds the entire rollout."""
    rewards, group, mask, logprobs = build_rollout_tensors(completions)
    return rewards, Batch(step, group, mask, logprobs, advantages=torch.zeros_like(mask), weights=mask / mask.sum())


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
