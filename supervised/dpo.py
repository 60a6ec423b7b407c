"""DPO: Direct Preference Optimization (arXiv 2305.18290).

Make a chosen reply more likely than a rejected one, each measured against the starting model. Nothing is sampled, and
there is no reward model. A pair's prompt is computed once.

    python -m supervised.dpo
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState
from accelerate.utils import set_seed
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint

from utils.completions import Completion, loss_mask
from utils.data import Prompt, load_tokenizer
from utils.data.packing import TokenRow, pack_pairs, pad, run_rows, tree_reach
from utils.data.supervised import load_examples, replies_of
from utils.errors import notify
from utils.kernels import use_fast_kernels
from utils.runs import devices, rounding
from utils.runs.exits import exit_cleanly, guarded
from utils.runs.flags import check_bounds
from utils.runs.folder import RunFolder
from utils.runs.loading import load_causal_lm, lora_targets


@dataclass
class Args:
    """Train a language model on pairs of a chosen and a rejected reply."""

    # Data
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id or folder of a causal language model
    trust_remote_code: bool = False  # run the code that comes with the model
    dataset: tuple[str, ...] = ("arithmetic",)  # built-in tasks, files, hub ids or a run's samples.jsonl
    dataset_weights: tuple[float, ...] = ()  # each set's share of the pairs; by size if empty
    eval_dataset: tuple[str, ...] = ()  # what to evaluate on; a held-out part of --dataset if empty
    prompt_column: str | None = None  # the prompt's column, where its name is unusual
    prompt_template: str | None = None  # makes the prompt from several columns, as in '{Body} {Question}'
    system_prompt: str | None = None  # an instruction put before every prompt
    chat_template: str | None = None  # a Jinja file to use in place of the model's template, or none
    chat_template_kwargs: str = ""  # switches for the chat template, as JSON
    max_length: int = 1_000_000  # drops rows of more tokens, and those that the model can't hold
    steps: int = 30  # optimiser steps; 0 only evaluates
    prompts_per_step: int = 8  # pairs in a step, over all processes
    seed: int = 1  # fixes their order

    # Algorithm
    method: Literal["dpo", "hinge", "ipo", "simpo"] = "dpo"  # simpo has no reference, and wants a --beta near 2
    beta: float = 0.1  # a larger one keeps the policy nearer to the starting model
    label_smoothing: float = 0.0  # the share of pairs taken to be the wrong way round, in dpo and simpo
    imitation_coef: float = 0.0  # weight of SFT's loss on the chosen replies
    simpo_margin: float = 0.5  # by how much simpo wants the chosen reply to win

    # Optimiser
    learning_rate: float = 1e-6  # AdamW's rate
    warmup_steps: int = 0  # steps over which the rate rises linearly
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"  # how the rate then falls toward 0
    weight_decay: float = 0.0  # AdamW's decoupled weight decay
    max_grad_norm: float = 1.0  # the gradient is clipped to this norm

    # Speed and memory
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto is bfloat16 where that is fast
    loss_scale: float = 4096.0  # in float16 it multiplies the loss, to keep small gradients; it adapts
    micro_batch_tokens: int = 0  # tokens in a pass; sets memory, never the gradient. 0 fits it to the device
    share_prefix: bool = True  # off gives the plain path: the same gradient, with nothing shared
    lora_rank: int = 0  # train LoRA adapters of this rank; 0 trains every weight
    lora_alpha: float | None = None  # adapters are scaled by this over the rank; the rank by default
    lora_experts: bool = True  # adapt a mixture's experts too
    gradient_checkpointing: bool = False  # recompute activations to save memory

    # Evaluation and records
    eval_every: int = 10  # steps between evaluations; 0 for none
    eval_prompts: int | None = None  # the most pairs; by default all of --eval-dataset, or 100 held out
    save_every: int = 10  # steps between checkpoints; 0 saves only the final model
    keep_models: bool = False  # keep the model of every save
    run_dir: str | None = None  # where the run is saved; a new folder in runs/ by default
    resume: bool = False  # go on from the checkpoint in --run-dir, if there is one
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "plainrl"  # the wandb project
    wandb_entity: str | None = None  # the wandb team
    exp_name: str = Path(__file__).stem  # the first part of the run's name

    # Nothing is sampled, so these are no flags.
    temperature = 1.0
    log_samples = 0

    def __post_init__(self) -> None:
        check_bounds(
            self,
            least={"max_length": 2, "beta": 1e-6, "label_smoothing": 0, "imitation_coef": 0, "simpo_margin": 0},
            most={"label_smoothing": 0 if self.method in ("hinge", "ipo") else 0.5},
        )


# The algorithm ====================================================================================


def compute_loss(
    logprobs: Tensor, ref_logprobs: Tensor, lengths: Tensor, mean_length: Tensor, args: Args
) -> dict[str, Tensor]:
    """Each pair's loss and metrics. The inputs are sums over a reply, [pairs, 2], with the chosen reply first."""
    gains = logprobs - ref_logprobs
    if args.method in ("ipo", "simpo"):
        gains = gains / lengths
    margins = gains[:, 0] - gains[:, 1]
    if args.method == "hinge":  # arXiv 2305.10425
        losses = (1 - args.beta * margins).relu()
    elif args.method == "ipo":  # arXiv 2310.12036
        losses = (margins - 1 / (2 * args.beta)) ** 2
    else:
        logits = args.beta * margins - (args.simpo_margin if args.method == "simpo" else 0)  # arXiv 2405.14734
        losses = (1 - args.label_smoothing) * softplus(-logits) + args.label_smoothing * softplus(logits)
    losses = losses - args.imitation_coef * logprobs[:, 0] / mean_length  # arXiv 2404.19733
    metrics = {"loss": losses, "accuracy": (margins.sign() + 1) / 2, "margin": margins}  # a tie is half right
    return metrics | {"chosen_logprob": logprobs[:, 0], "rejected_logprob": logprobs[:, 1]}


# Training =========================================================================================


@guarded()
def train(args: Args) -> Path:
    """Runs the whole algorithm and returns the run's folder."""
    accelerator = start_processes()
    run = RunFolder(args, Path(__file__))
    args = run.args  # a copy, which the loop may change

    # The data. Bad input is refused here, before any weights load.
    tokenizer = load_tokenizer(args)
    train_set, held_out = load_examples(args, tokenizer, run.data, "dpo")

    # The networks and the optimiser.
    set_seed(args.seed)
    model = load_model(args, trainable=True)
    policy = distribute(Policy(model, args), accelerator, args)
    reference = None if args.method == "simpo" else load_reference(policy, accelerator, args)
    groups = [{"params": [p for p in policy.parameters() if p.requires_grad], "peak_lr": args.learning_rate}]
    optimizer = torch.optim.AdamW(groups, weight_decay=args.weight_decay, fused=True)
    measure = partial(run_batch, policy, reference, model, accelerator, sharing_reach(model, args), args)

    # A resume brings back the steps that are done, and the position in the stream of examples.
    steps_done, position = run.start(model, tokenizer, optimizer)
    evaluate_if_due(steps_done, run, measure, held_out)
    for step in run.steps(steps_done):
        examples = train_set.take(position, args.prompts_per_step)
        position += len(examples)
        metrics = measure(replies_of(examples))
        metrics["grad_norm"] = optimizer_step(optimizer, metrics, step, args)
        run.lap("update")
        run.log(step, metrics, [], [])
        evaluate_if_due(step, run, measure, held_out)
        run.save_if_due(step, position)  # last, so that a saved step always has its evaluation

    return run.finish()


@torch.no_grad()
def evaluate_if_due(
    step: int, run: RunFolder[Args], measure: Callable[..., dict[str, float]], held_out: list[Prompt]
) -> None:
    if held_out and run.needs_evaluation(step):
        metrics = measure(replies_of(held_out))
        notify(f"Step {step}: held-out " + ", ".join(f"{name} {value:.3f}" for name, value in metrics.items()))
        run.log_evaluation(step, {f"eval/{name}": value for name, value in metrics.items()}, [], [])


def run_batch(
    policy: nn.Module,
    reference: nn.Module | None,
    model: Any,
    accelerator: Accelerator,
    reach: int,
    args: Args,
    completions: list[Completion],
) -> dict[str, float]:
    """The loss and the metrics of a whole batch. Outside `no_grad`, it also accumulates the gradient."""
    rank = accelerator.process_index
    world = accelerator.num_processes
    mask = loss_mask(completions)  # 1 on the assistant's tokens
    mean_length = mask[::2].sum(1).mean()  # of the chosen replies

    def reply_logprobs(network: nn.Module, rows: list[TokenRow], index: Tensor) -> Tensor:
        with devices.autocast(accelerator.device, args):
            logprobs = run_rows(network, rows, completions, mask.shape[1])
        return (logprobs * mask[index]).sum(1)[index.argsort()].view(-1, 2)

    micro_batches = pack_pairs(completions, args.micro_batch_tokens, reach)
    sums: dict[str, Any] = defaultdict(float)
    for start in range(0, len(micro_batches), world):
        # Every process must make as many passes: one that has run out repeats the last, with no weight.
        rows = micro_batches[min(start + rank, len(micro_batches) - 1)]
        counts = start + rank < len(micro_batches)
        index = pad([[i for row in rows for i in row.predictors]])[0]
        lengths = mask[index.sort().values].sum(1).view(-1, 2)
        with torch.no_grad(), adapters_off(model, args):
            ref_logprobs = reply_logprobs(reference, rows, index) if reference else torch.zeros_like(lengths)
        # DDP averages the gradient once, in the last pass. FSDP must do so in each, to keep it sharded.
        sync = start + world >= len(micro_batches) or devices.is_sharded()
        with nullcontext() if sync else accelerator.no_sync(policy):
            per_pair = compute_loss(reply_logprobs(policy, rows, index), ref_logprobs, lengths, mean_length, args)
            metrics = {name: values.sum() / (len(completions) // 2) for name, values in per_pair.items()}
            if torch.is_grad_enabled():
                (metrics["loss"] * counts * world * devices.loss_scale(args)).backward()  # processes average
        for name, value in metrics.items():
            sums[name] += value.detach() * counts
    return devices.sum_over_processes(sums)


# From here on, every script has the same text. First, the optimiser's steps =======================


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
