"""A reward model, trained on preferences with the Bradley-Terry loss (arXiv 2203.02155).

A linear head scores a prompt and its response at their last token, and a chosen response should score above a
rejected one. The training text has exactly the format that --reward RUN/model uses. A pair's prompt is computed
once.

    python -m supervised.reward_model
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal

import plainrl.preflight  # noqa: F401 - answers --help or a bad flag before the slow imports

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState
from accelerate.utils import set_seed
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint

from plainrl import log_message
from plainrl.data import ChatFormat, Prompt
from plainrl.distributed import broadcast_sharded_weights, gather_full_tensor, is_sharded
from plainrl.hardware import get_compute_dtype, prepare_libraries, use_fast_kernels
from plainrl.runs import RunDirectory, handle_cli_errors, training_context, validate_args
from utils import packing, precision
from utils.completions import Completion
from utils.distributed import all_reduce_metrics
from utils.models import get_lora_targets, get_model_source, is_decoder_layer
from utils.packing import TokenOutputs, can_share_prefixes, pad
from utils.supervised import get_replies, load_examples, pack_pairs
from utils.tokenization import load_tokenizer


@dataclass
class Args:
    """Train a reward model on pairs of a chosen and a rejected response."""

    # Data
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id or directory of a causal language model
    trust_remote_code: bool = False  # run the code that comes with the model
    dataset: tuple[str, ...] = ("arithmetic",)  # built-in tasks, files, hub ids or a run's samples.jsonl
    dataset_weights: tuple[float, ...] = ()  # each dataset's fraction of the pairs; by size if empty
    eval_dataset: tuple[str, ...] = ()  # what to evaluate on; a held-out part of --dataset if empty
    prompt_column: str | None = None  # the prompt's column, if it is not detected
    prompt_template: str | None = None  # builds the prompt from several columns, as in '{Body} {Question}'
    chat_template: str | None = None  # a Jinja file that replaces the model's template, or none
    max_length: int = 1_000_000  # drops rows with more tokens, and those beyond the context length
    steps: int = 30  # optimiser steps; 0 only evaluates
    epochs: float | None = None  # passes over the training examples; replaces --steps
    prompts_per_step: int = 8  # pairs in a step, over all processes
    seed: int = 1  # fixes the examples' order

    # Algorithm
    centre_coef: float = 0.0  # weight of a penalty that centres a pair's scores on 0 (arXiv 2312.09244)

    # Optimiser
    learning_rate: float = 1e-4  # AdamW's learning rate
    warmup_steps: int = 0  # steps of linear learning rate warmup
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"  # learning rate decay after the warmup
    weight_decay: float = 0.0  # AdamW's decoupled weight decay
    max_grad_norm: float = 1.0  # the gradient is clipped to this norm

    # Speed and memory
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto is bfloat16 where that is fast
    loss_scale: float = 4096.0  # the initial value of float16's dynamic loss scale
    micro_batch_tokens: int = 0  # tokens per micro-batch; affects memory, not the gradient. 0 is automatic
    share_prefix: bool = True  # off disables prefix sharing, and gives the same gradient
    lora_rank: int = 0  # train LoRA adapters of this rank; 0 trains every weight
    lora_alpha: float | None = None  # adapters are scaled by this over the rank; the rank by default
    lora_experts: bool = True  # also adapt the experts of a mixture-of-experts model
    gradient_checkpointing: bool = False  # recompute activations to save memory
    compile: bool = False  # compile each decoder layer and the output head with torch.compile

    # Evaluation and logging
    eval_every: int = 10  # steps between evaluations; 0 for none
    eval_prompts: int | None = None  # maximum pair count; by default all of --eval-dataset, or 100 held out
    save_every: int = 10  # steps between checkpoints; 0 saves only the final model
    save_every_minutes: float = 0.0  # also save once this long has passed since the last save; 0 for never
    keep_checkpoints: int = 1  # how many of the latest checkpoints to keep, for `plainrl fork`; -1 keeps all
    keep_models: bool = False  # keep the model of every save
    run_dir: str | None = None  # where the run is saved; a new directory in runs/ by default
    resume: bool = False  # continue from the checkpoint in --run-dir, if there is one
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "plainrl"  # the wandb project
    wandb_entity: str | None = None  # the wandb team
    exp_name: str = Path(__file__).stem  # the first part of the run's name

    log_samples = 0  # nothing is sampled, so this is a constant and not a flag

    def __post_init__(self) -> None:
        validate_args(self, minimum={"max_length": 2, "centre_coef": 0})


# The algorithm ====================================================================================


def compute_loss(scores: Tensor, target_margins: Tensor, args: Args) -> dict[str, Tensor]:
    """Each pair's loss and metrics. `scores` is [pairs, 2], with the chosen response first."""
    chosen, rejected = scores.unbind(1)
    margins = chosen - rejected
    losses = softplus(target_margins - margins) + args.centre_coef * (chosen + rejected) ** 2
    return {"loss": losses, "accuracy": compute_accuracy(margins), "margin": margins, "mean_score": scores.mean(1)}


def compute_accuracy(margins: Tensor) -> Tensor:
    """1 for a positive margin, 0 for a negative one, and 0.5 for a tie."""
    return (margins.sign() + 1) / 2


def get_pad_id(tokenizer: Any) -> int:
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def encode_for_scoring(row: dict[str, Any], response: Any, tokenizer: Any) -> Completion:
    """Tokenize as --reward does for a model, without trailing padding. The completion is one placeholder token."""
    text = ChatFormat(tokenizer).render_for_scoring(row["prompt"], response, row)
    ids = tokenizer(text, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]
    while ids[-1:] == [get_pad_id(tokenizer)]:
        ids.pop()
    return Completion(Prompt(ids, {"margin": float(row.get("margin") or 0)}, ""), 0, ids=[0])


class Scorer(nn.Module):
    """Compute each sequence's score. DDP and FSDP hook `forward`, so the head must run inside it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, Any], last_indices: Tensor, _: Tensor) -> TokenOutputs:
        states = self.model.base_model(**inputs)[0].flatten(0, 1).index_select(0, last_indices)
        return TokenOutputs(self.model.score(states)[:, 0].float())


def load_model(args: Args, pad_id: int) -> Any:
    """Load the language model with a scalar head instead of its LM head. The head is trained under LoRA too."""
    model = get_model_source(args).load_model(
        as_scorer=True,
        dtype=get_compute_dtype(args.precision) if args.lora_rank else torch.float32,
        device_map="meta" if is_sharded() and not PartialState().is_main_process else None,  # only rank 0 has values
        use_kernels=False,  # in eval mode, the hub's kernels would be those without a backward pass
    )
    model.config.get_text_config().pad_token_id = pad_id  # transformers uses it to find a sequence's last token
    model.score.float()
    precision.dither_weights(model, args.precision)
    use_fast_kernels(model, args.compile)
    if args.lora_rank:
        import peft

        alpha: Any = args.lora_alpha or args.lora_rank
        targets = get_lora_targets(model, args.lora_experts)
        lora = peft.LoraConfig(task_type="SEQ_CLS", r=args.lora_rank, lora_alpha=alpha, **targets)
        peft.get_peft_model(model, lora)  # adds the adapters to `model` in place
    if args.gradient_checkpointing:
        for layer in filter(is_decoder_layer, model.modules()):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model.eval()


# Training =========================================================================================


@training_context()
def train(args: Args) -> Path:
    """Run the algorithm, and return the run's directory."""
    accelerator = create_accelerator()
    run = RunDirectory(args, Path(__file__))
    args = run.args  # a copy, which the loop may change

    # The data. Invalid input raises here, before any weights load.
    tokenizer = load_tokenizer(args)
    train_examples, eval_examples = load_examples(args, tokenizer, run.data, "reward_model", encode_for_scoring)
    run.resolve_epochs(len(train_examples))

    # The network and the optimiser.
    set_seed(args.seed)
    model = load_model(args, get_pad_id(tokenizer))
    scorer = prepare_model(Scorer(model), accelerator, args)
    param_groups = [{"params": [p for p in scorer.parameters() if p.requires_grad], "peak_lr": args.learning_rate}]
    optimizer = torch.optim.AdamW(param_groups, weight_decay=args.weight_decay, fused=True)
    process_batch = partial(run_batch, scorer, accelerator, can_share_prefixes(model, args), args)

    # A resume restores the number of completed steps, and the position in the stream of examples.
    steps_done, position = run.start(model, tokenizer, optimizer)
    evaluate_if_due(steps_done, run, process_batch, eval_examples)
    for step in run.iterate_steps(steps_done):
        examples = train_examples.take(position, args.prompts_per_step)
        position += len(examples)
        metrics = process_batch(get_replies(examples))
        metrics["grad_norm"] = optimizer_step(optimizer, metrics, step, args)
        metrics["trained_tokens"] = sum(len(reply.ids) - len(reply.masked_indices) for reply in get_replies(examples))
        run.record_time("update")
        run.log(step, metrics, [], [])
        evaluate_if_due(step, run, process_batch, eval_examples)
        run.save_if_due(step, position)  # last, so that a saved step always has its evaluation

    return run.finish()


@torch.no_grad()
def evaluate_if_due(
    step: int, run: RunDirectory[Args], process_batch: Callable[..., dict[str, float]], eval_examples: list[Prompt]
) -> None:
    if eval_examples and run.needs_evaluation(step):
        metrics = process_batch(get_replies(eval_examples))
        log_message(f"Step {step}: held-out " + ", ".join(f"{name} {value:.3f}" for name, value in metrics.items()))
        run.log_evaluation(step, {f"eval/{name}": value for name, value in metrics.items()}, [], [])


def run_batch(
    scorer: nn.Module, accelerator: Accelerator, share_prefix: bool, args: Args, completions: list[Completion]
) -> dict[str, float]:
    """Return a batch's loss and metrics. Outside `no_grad`, also accumulate the gradient."""
    rank = accelerator.process_index
    world_size = accelerator.num_processes
    lengths = pad([[len(c.prompt.ids) for c in completions]]).view(-1, 2)
    target_margins = pad([[c.prompt.row["margin"] for c in completions[::2]]], 0.0)[0]
    micro_batches = pack_pairs(completions, args.micro_batch_tokens, share_prefix)
    sums: dict[str, Any] = defaultdict(float)
    for start in range(0, len(micro_batches), world_size):
        # All ranks must run the same number of forward passes, so a rank may repeat the last one with weight 0.
        rows = micro_batches[min(start + rank, len(micro_batches) - 1)]
        weight = float(start + rank < len(micro_batches))
        index = packing.get_completion_indices(rows)
        pairs = index.sort().values[::2] // 2
        # DDP averages the gradient once, in the last micro-batch. FSDP must do so in each, to keep it sharded.
        should_sync = start + world_size >= len(micro_batches) or is_sharded()
        with nullcontext() if should_sync else accelerator.no_sync(scorer):
            with precision.autocast(accelerator.device, args.precision):
                scores = packing.forward_packed(scorer, rows, completions, 1).values[index.argsort()].view(-1, 2)
            per_pair = compute_loss(scores, target_margins[pairs], args)
            per_pair["longer_wins"] = compute_accuracy(lengths[pairs, 0] - lengths[pairs, 1])  # a baseline accuracy
            metrics = {name: values.sum() / len(lengths) for name, values in per_pair.items()}
            if torch.is_grad_enabled():
                (metrics["loss"] * weight * world_size * precision.get_loss_scale(args)).backward()  # ranks average
        for name, value in metrics.items():
            sums[name] += value.detach() * weight
    return all_reduce_metrics(sums)


# From here on, every script has the same text. First, the optimiser's steps =======================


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


# Models ===========================================================================================


def create_accelerator() -> Accelerator:
    prepare_libraries()
    group_kwargs = InitProcessGroupKwargs(backend=None, timeout=timedelta(hours=3))  # for a slow save or judge
    return Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no", kwargs_handlers=[group_kwargs])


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


if __name__ == "__main__":
    import tyro

    with handle_cli_errors():
        train(tyro.cli(Args))
