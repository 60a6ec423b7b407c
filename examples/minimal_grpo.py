"""GRPO in one file: sample answers, score them, and make the better ones more likely.

The task is to complete `47 + 8 =` with the sum, and then to stop. The file imports nothing from PlainRL, and
saves no model.

    pip install torch transformers tyro
    python minimal_grpo.py

Shapes: N is the number of completions, P the prompt length and T the completion length, both in tokens.
"""

import random
import re
import sys
from dataclasses import dataclass
from typing import Any

import torch
import transformers
import tyro
from torch import Tensor

PROMPTS_PER_STEP = 6
GROUP_SIZE = 8  # completions for each prompt
MAX_NEW_TOKENS = 5  # a space, two digits, a period and the end-of-sequence (EOS) token
LEARNING_RATE = 2e-5
EVAL_PROBLEMS = 100
EVAL_EVERY = 10  # steps between evaluations

Problem = tuple[int, int]  # the two addends


@dataclass
class Args:
    """Train a language model with GRPO to add two numbers."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id or directory of a causal language model
    steps: int = 20  # rollouts to train on, with one optimiser step each
    seed: int = 1  # fixes the training problems' order and the samples


# The task =========================================================================================


def split_problems() -> tuple[list[Problem], list[Problem]]:
    """Return the training problems and the held-out problems. The split is the same for every seed."""
    problems = [(a, b) for a in range(10, 91) for b in range(1, 10)]
    random.Random(0).shuffle(problems)
    return problems[EVAL_PROBLEMS:], problems[:EVAL_PROBLEMS]


def format_prompt(problem: Problem) -> str:
    # The default model has no BOS token and misreads a digit in the first position, so a word comes first.
    return f"Answer: {problem[0]} + {problem[1]} ="


def has_correct_sum(problem: Problem, text: str) -> bool:
    """Whether the first number in `text` is the sum. This lenient check ignores the format."""
    return re.findall(r"-?\d+(?:\.\d+)?", text)[:1] == [str(sum(problem))]


def compute_reward(problem: Problem, text: str, is_finished: bool) -> float:
    """1 if the sum is correct and the completion ended within MAX_NEW_TOKENS, otherwise 0."""
    return float(has_correct_sum(problem, text) and is_finished)


# The algorithm ====================================================================================


@dataclass
class Rollout:
    ids: Tensor  # [N, P + T]: prompts padded on the left, then completions padded on the right
    attention_mask: Tensor  # [N, P + T]: 0 on padding
    mask: Tensor  # [N, T]: 1 on sampled tokens, the EOS included
    texts: list[str]  # the decoded completions
    rewards: Tensor  # [N]


def generate_rollout(model: Any, tokenizer: Any, problems: list[Problem], do_sample: bool) -> Rollout:
    """Generate and score one completion for each problem. Decoding is greedy unless `do_sample` is set."""
    prompts = tokenizer([format_prompt(p) for p in problems], padding=True, return_tensors="pt").to(model.device)
    # The gradient is only valid for samples from the full distribution, so top-k filtering is disabled.
    options = {"do_sample": True, "top_k": 0} if do_sample else {}
    ids = model.generate(prompts.input_ids, attention_mask=prompts.attention_mask, **options)
    completion_ids = ids[:, prompts.input_ids.shape[1] :]

    eos_ids = torch.tensor(model.generation_config.eos_token_id, device=model.device)
    is_eos = torch.isin(completion_ids, eos_ids).long()
    mask = (is_eos.cumsum(1) - is_eos == 0).long()  # 1 where no EOS precedes the token
    attention_mask = torch.cat([prompts.attention_mask, mask], dim=1)

    texts = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
    is_finished = is_eos.any(1).tolist()
    rewards = [compute_reward(*values) for values in zip(problems, texts, is_finished)]
    return Rollout(ids, attention_mask, mask, texts, torch.tensor(rewards, device=model.device))


def compute_advantages(rewards: Tensor) -> Tensor:
    """A = (R - group mean) / (group std + 1e-6), where a group is the completions of one prompt. [N] -> [N]"""
    groups = rewards.view(-1, GROUP_SIZE)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    return advantages.flatten()


def compute_logprobs(model: Any, ids: Tensor, attention_mask: Tensor, length: int) -> Tensor:
    """The log-probability of each of the last `length` tokens, given the tokens before it. [N, P + T] -> [N, T]"""
    position_ids = (attention_mask.cumsum(1) - 1).clamp(min=0)  # left padding must not shift the positions
    inputs = {"input_ids": ids, "attention_mask": attention_mask, "position_ids": position_ids}
    # The logits at position t predict token t + 1, so the last token is a target and never an input.
    logits = model(**{name: tensor[:, :-1] for name, tensor in inputs.items()}, logits_to_keep=length).logits
    return logits[:, -length:].log_softmax(2).gather(2, ids[:, -length:, None]).squeeze(2)


def accumulate_gradient(model: Any, rollout: Rollout) -> None:
    """Backpropagate the loss -A * log-prob, averaged over each completion's tokens and then over completions.

    GRPO's paper writes -A * ratio and clips it, with ratio = exp(log-prob - log-prob when sampled). With one
    optimiser step per rollout the ratio is 1, so the clip is inactive and the gradient is the same as here.
    """
    advantages = compute_advantages(rollout.rewards)
    rows = advantages != 0  # a group with equal rewards has no gradient, so it needs no forward pass
    if not rows.any():
        return
    mask = rollout.mask[rows]
    logprobs = compute_logprobs(model, rollout.ids[rows], rollout.attention_mask[rows], mask.shape[1])
    token_losses = -advantages[rows, None] * logprobs
    completion_losses = (token_losses * mask).sum(1) / mask.sum(1)
    loss = completion_losses.sum() / len(advantages)
    loss.backward()


# Training =========================================================================================


def load_model(name: str) -> tuple[Any, Any]:
    """Return the model and its tokenizer. Weights are float32, since bfloat16 rounds small updates away."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # This discards the model's own sampling defaults, such as a temperature or a repetition penalty.
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=MAX_NEW_TOKENS,
        eos_token_id=model.generation_config.eos_token_id or tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.to(device).eval(), tokenizer  # eval mode disables dropout


def evaluate_model(model: Any, tokenizer: Any, problems: list[Problem]) -> None:
    rollout = generate_rollout(model, tokenizer, problems, do_sample=False)
    lenient_score = sum(has_correct_sum(*values) for values in zip(problems, rollout.texts)) / len(problems)
    example = format_prompt(problems[0]) + rollout.texts[0]
    print(f"held-out reward {rollout.rewards.mean():.0%}, correct sum in any format {lenient_score:.0%}: {example!r}")


def train_model(args: Args) -> None:
    torch.manual_seed(args.seed)
    rng = random.Random(args.seed)
    train_problems, eval_problems = split_problems()
    model, tokenizer = load_model(args.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0.0, fused=True)

    evaluate_model(model, tokenizer, eval_problems)
    for step in range(1, args.steps + 1):
        # 1. Sample a group of completions for each problem, and score them.
        problems = [problem for problem in rng.sample(train_problems, PROMPTS_PER_STEP) for _ in range(GROUP_SIZE)]
        rollout = generate_rollout(model, tokenizer, problems, do_sample=True)

        # 2. Make the completions that beat their group's mean more likely, and the others less likely.
        accumulate_gradient(model, rollout)
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()

        print(f"step {step}: training reward {rollout.rewards.mean():.0%}", flush=True)
        if step % EVAL_EVERY == 0 or step == args.steps:
            evaluate_model(model, tokenizer, eval_problems)


if __name__ == "__main__":
    # In a notebook cell, sys.argv holds the kernel's own flags.
    train_model(tyro.cli(Args, args=[] if "ipykernel" in sys.modules else None))
