"""The training loop of the experiments. It calls functions 1 to 7 of functions.py."""

import functools
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import functions
import torch
import transformers
from configurations import Config
from task import Problem, is_correct, split_problems
from torch import Tensor

MODEL_DIRECTORY = Path(__file__).parent / "model"
PROMPTS_PER_STEP = 16
GROUP_SIZE = 8
MICRO_BATCH_SIZE = 64
MAX_NEW_TOKENS = 20  # a solution has 11 tokens, the end-of-sequence (EOS) token included, and each repeat adds 2
METRICS = ["accuracy %", "reward", "length", "KL"]
TRAIN_PROBLEMS, EVAL_PROBLEMS = split_problems()


@dataclass
class Rollout:
    ids: Tensor  # [N, P + T]; every prompt has the same length
    mask: Tensor  # [N, T]
    texts: list[str]
    correct: Tensor  # [N]: 1 for a correct completion, otherwise 0


@dataclass
class Result:
    metrics: dict[str, float]  # by the names in METRICS: means over the held-out problems
    example: str  # the completion for the first held-out problem


@functools.cache
def load_tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(MODEL_DIRECTORY)


def load_model() -> Any:
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL_DIRECTORY, dtype=torch.float32)


def sample_rollout(model: Any, problems: list[Problem]) -> Rollout:
    """Sample one completion for each problem, at temperature 1."""
    tokenizer = load_tokenizer()
    prompt_ids = torch.tensor(tokenizer([problem.prompt for problem in problems]).input_ids)
    ids = model.generate(prompt_ids, do_sample=True, top_k=0, max_new_tokens=MAX_NEW_TOKENS)
    completion_ids = ids[:, prompt_ids.shape[1] :]
    is_eos = (completion_ids == tokenizer.eos_token_id).long()
    mask = (is_eos.cumsum(1) - is_eos == 0).float()  # 1 where no EOS precedes the token
    texts = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
    correct = torch.tensor([float(is_correct(problem, text)) for problem, text in zip(problems, texts)])
    return Rollout(ids, mask, texts, correct)


def compute_rewards(rollout: Rollout, config: Config) -> Tensor:
    """[N]"""
    equals_counts = torch.tensor([text.count("=") for text in rollout.texts])
    return rollout.correct + config.reward_offset + config.equals_bonus * equals_counts


def compute_advantages(rewards: Tensor, config: Config) -> Tensor:
    """[N] -> [N]"""
    groups = rewards.view(PROMPTS_PER_STEP, GROUP_SIZE)
    if config.baseline == "leave-one-out":
        return functions.subtract_baseline(groups).flatten()
    if config.baseline == "group":
        return functions.compute_group_advantages(groups).flatten()
    return rewards


def compute_logprobs(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """[N, P + T] -> [N, T]. Padding follows the completion, so causal attention needs no mask."""
    return functions.compute_token_logprobs(model(ids, use_cache=False).logits, ids, mask)


def update_policy(policy: Any, reference: Any, optimizer: Any, rollout: Rollout, config: Config) -> None:
    """Take `config.epochs` optimiser steps on one rollout."""
    advantages = compute_advantages(compute_rewards(rollout, config), config)
    with torch.no_grad():
        old_logprobs = compute_logprobs(policy, rollout.ids, rollout.mask) if config.clip is not None else None
        ref_logprobs = compute_logprobs(reference, rollout.ids, rollout.mask) if config.kl_coef else None
    for _ in range(config.epochs):
        for rows in torch.arange(len(advantages)).split(MICRO_BATCH_SIZE):
            mask = rollout.mask[rows]
            logprobs = compute_logprobs(policy, rollout.ids[rows], mask)
            if old_logprobs is None:
                losses = functions.compute_reinforce_loss(logprobs, advantages[rows], mask)
            else:
                losses = functions.compute_clipped_loss(
                    logprobs, old_logprobs[rows], advantages[rows], mask, config.clip
                )
            if ref_logprobs is not None:
                losses = losses + config.kl_coef * functions.estimate_kl(logprobs, ref_logprobs[rows], mask, "k3")
            functions.aggregate_loss(losses, mask, rollout.mask, config.aggregation, MAX_NEW_TOKENS).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def evaluate_policy(policy: Any, reference: Any, config: Config) -> Result:
    """Sample and score one completion for each held-out problem."""
    rollout = sample_rollout(policy, EVAL_PROBLEMS)
    logprobs = compute_logprobs(policy, rollout.ids, rollout.mask)
    ref_logprobs = compute_logprobs(reference, rollout.ids, rollout.mask)
    metrics = {
        "accuracy %": 100 * rollout.correct,
        "reward": compute_rewards(rollout, config),
        "length": rollout.mask.sum(1),
        "KL": functions.estimate_kl(logprobs, ref_logprobs, rollout.mask, "k1").sum(1),
    }
    return Result({name: metrics[name].mean().item() for name in METRICS}, rollout.texts[0])


@functools.cache  # some experiments share a configuration
def train_policy(config: Config, seed: int) -> Result:
    """Train the initial model, and return the result of `evaluate_policy`."""
    torch.set_num_threads(1)  # the model is too small to gain from more
    policy, reference = load_model(), load_model()
    optimizer = torch.optim.AdamW(policy.parameters(), lr=config.learning_rate, weight_decay=0.0, fused=True)
    torch.manual_seed(seed)
    rng = random.Random(seed)
    for _ in range(config.steps):
        problems = [problem for problem in rng.sample(TRAIN_PROBLEMS, PROMPTS_PER_STEP) for _ in range(GROUP_SIZE)]
        update_policy(policy, reference, optimizer, sample_rollout(policy, problems), config)
    return evaluate_policy(policy, reference, config)
