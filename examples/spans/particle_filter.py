"""Particle filtering (arXiv 2502.01618): decode step by step, and resample the partial completions by a step scorer.

Each of N particles is extended by one step and gets a score s in (0, 1). N are then drawn in proportion to s / (1 - s).
The answer is the finished particle with the highest s. Unlike beam search, it keeps a low-scoring particle sometimes.

    python -m examples.spans.particle_filter

The weights are those of the authors' code, with finished particles resampled too. Particle Gibbs and temperature
annealing are omitted. The defaults are the lab's, where a program with noise replaces the process reward model.
"""

import copy
import random
from statistics import fmean
from typing import TYPE_CHECKING, Any

import tyro

from plainrl import InputError
from plainrl.cli.lab import LAB_DIRECTORY
from plainrl.runs import handle_cli_errors

if TYPE_CHECKING:
    from utils.completions import Completion

LAB_SCORER = f"{LAB_DIRECTORY.parent / 'spans' / 'lab_steps.py'}:score_prefix"


def compute_resampling_probabilities(scores: list[float]) -> list[float]:
    if invalid_scores := [score for score in scores if not 0 <= score <= 1]:
        raise InputError(f"--scorer must return a probability, not {invalid_scores[0]}")
    odds = [max(score, 1e-7) / max(1 - score, 1e-7) for score in scores]
    return [value / sum(odds) for value in odds]


def copy_particle(particle: Completion, rng: random.Random) -> Completion:
    """The copy has its own seed, so that copies of one particle diverge."""
    return copy.replace(particle, ids=[*particle.ids], logprobs=[*particle.logprobs], seed=rng.getrandbits(62))


def filter_particles(groups: list[list[Completion]], sampler: Any, scorer: Any, rng: random.Random) -> list[Completion]:
    """Return each group's answer. The sampler's stop string ends a step, and its stop token ends a particle."""
    import grpo

    def is_active(particle: Completion) -> bool:
        return particle.finish_reason != "token" and particle.get_remaining_tokens(sampler.max_length) > 0

    answers = []
    while groups:
        active_particles = [particle for group in groups for particle in group if is_active(particle)]
        grpo.generate_completions(sampler, active_particles, sampler.args.temperature)
        grpo.score(active_particles, scorer, sampler.stops.tokenizer)
        unfinished_groups = []
        for group in groups:
            if any(map(is_active, group)):
                probabilities = compute_resampling_probabilities([particle.score.total for particle in group])
                drawn = rng.choices(group, probabilities, k=len(group))
                unfinished_groups.append([copy_particle(particle, rng) for particle in drawn])
            else:
                answers.append(max(group, key=lambda p: (p.finish_reason == "token", p.score.total)))
        groups = unfinished_groups
    return answers


def main(
    model: str = str(LAB_DIRECTORY / "second"),
    dataset: str = "chains-test-medium",
    scorer: str = LAB_SCORER,
    step_end: str = "=",
    particle_counts: tuple[int, ...] = (1, 4, 16),
    max_prompts: int = 100,
    max_new_tokens: int = 36,
    seed: int = 1,
) -> dict[int, float]:
    """Print the accuracy for each number of particles.

    Args:
        model: hub id or directory of a causal language model
        dataset: a built-in task, file or hub id, whose default reward gives the accuracy
        scorer: a --reward that returns the probability that a partial completion is correct
        step_end: the string that ends a step
        particle_counts: the values of N
        max_prompts: the maximum number of prompts
        max_new_tokens: a particle's token limit
        seed: fixes the prompts and the samples
    """
    if min(*particle_counts, max_prompts, max_new_tokens) < 1:
        raise InputError("--particle-counts, --max-prompts and --max-new-tokens must be at least 1")
    import grpo
    from utils.completions import split_groups

    accelerator = grpo.create_accelerator()
    args = grpo.Args(model=model, dataset=(dataset,), max_new_tokens=max_new_tokens, eval_every=0, seed=seed)
    tokenizer = grpo.load_tokenizer(args)
    stream = grpo.load_prompts(args, tokenizer)[0]
    prompts = stream.take(0, min(max_prompts, len(stream)))
    step_scorer, verifier = grpo.Rewards([scorer], (), prompts), grpo.Rewards((), (), prompts)
    network = grpo.load_model(args, trainable=False).to(accelerator.device)
    stops = grpo.build_stop_criteria(network, tokenizer, [step_end])
    sampler = grpo.TorchSampler(network, stops, grpo.compute_max_model_length(prompts, args), args)
    accuracies = {}
    for particle_count in particle_counts:
        rng = random.Random(seed)
        groups = split_groups(grpo.create_completion_groups(prompts, particle_count, max_new_tokens, rng))
        answers = filter_particles(groups, sampler, step_scorer, rng)
        grpo.score(answers, verifier, tokenizer)
        accuracies[particle_count] = fmean(answer.score.task >= 1 for answer in answers)
        print(f"{particle_count} particles: accuracy {accuracies[particle_count]:.2f} on {len(answers)} prompts")
    return accuracies


if __name__ == "__main__":
    with handle_cli_errors():
        tyro.cli(main)
