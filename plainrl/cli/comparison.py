"""The stages of `plainrl analyze`: evaluate both models, then compare their results, their tokens and their weights."""

import gc
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from accelerate import PartialState

import grpo
from plainrl.analysis import outcomes, sparsity, tokens
from plainrl.analysis.figure import write_analysis_figure
from plainrl.analysis.problems import (
    PROBLEMS_FILE,
    Problem,
    has_binary_reward,
    is_correct,
    read_evaluation_metrics,
    read_problems,
    write_rows,
    write_summary,
)
from plainrl.analysis.settings import Evaluation
from plainrl.cli.eval import create_script_args, run_evaluation
from plainrl.cli.model_probe import ModelProbe
from plainrl.errors import InputError, log_message
from plainrl.hardware import prepare_libraries
from plainrl.models.loading import ModelSource, load_config
from plainrl.remote import RemoteObject
from plainrl.rewards import math_reward
from plainrl.runs import resolve_sampler, training_context
from plainrl.runs.config import read_config
from plainrl.runs.logs import SAMPLES, Record
from plainrl.runs.samples import decode_prompt
from utils.dataset import load_prompts
from utils.evaluation import compute_pass_at_k
from utils.rewards import Rewards
from utils.tokenization import load_tokenizer

if TYPE_CHECKING:
    from plainrl.cli.analyze import AnalyzeCommand

ROLES = ("base", "trained")
# A script inherits these from its model's run, so both models are given the values that the trained one resolves.
RESOLVED_FLAGS = ("reward", "reward_weights", "max_new_tokens", "eval_max_new_tokens", "stop", "chat_template_kwargs")


@dataclass
class EvaluationWorker:
    evaluation: Evaluation

    def run(self) -> None:
        run_evaluation(self.evaluation)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def pair_problems(*evaluations: list[Problem]) -> list[list[Problem]]:
    """Each evaluation's problems, reduced to those that have samples in all of them, in the order of the first."""
    by_key = [{problem.key: problem for problem in problems if problem.samples} for problems in evaluations]
    keys = [key for key in by_key[0] if all(key in problems for problems in by_key)]
    if not keys:
        raise InputError("the models have no held-out problem in common. Pass the problems with --dataset.")
    if excluded_count := len(evaluations[0]) - len(keys):
        log_message(f"note: {excluded_count:,} problem(s) are excluded, since not every evaluation scored them")
    return [[problems[key] for key in keys] for problems in by_key]


def compute_mean_answer_entropy(problems: list[Problem]) -> float:
    """All completions without an answer count as one answer."""
    answers = [
        [
            math_reward.extract_vote(row["completion"], bool(problem.first_row.get("opens_thinking"))) or None
            for row in problem.samples
        ]
        for problem in problems
    ]
    return fmean(map(outcomes.compute_answer_entropy, answers))


class ModelComparison:
    """The constructor validates the input, before any weights load."""

    def __init__(self, base: str, evaluation: Evaluation, command: AnalyzeCommand, output_directory: Path) -> None:
        self.command = command
        self.output_directory = output_directory
        self.models = {"base": base, "trained": evaluation.flags["model"]}
        self.is_agent = evaluation.script != "grpo"
        if self.is_agent and (command.cot_reward or command.prefix_fractions):
            raise InputError("--cot-reward and --prefix-fractions do not apply to an agent's episodes. Remove them.")
        if command.plan_template is not None and evaluation.flags.get("eval_dataset"):
            if command.prompts:  # the subset is selected by a hash of the prompts, which the template changes
                raise InputError("--plan-template needs every problem of --dataset. Remove --prompts.")
            evaluation = evaluation.override_flags(eval_prompts=None)

        prepare_libraries()
        evaluation = evaluation.override_flags(eval_greedy=False)
        args = self.args = create_script_args(evaluation)
        resolved = {name: getattr(args, name) for name in RESOLVED_FLAGS}
        self.evaluation = evaluation.override_flags(
            **resolved, dataset=args.dataset, system_prompt=args.system_prompt or ""
        )
        self.uses_vllm = resolve_sampler(args) == "vllm"
        load_config(self.get_source("base"))
        self.tokenizers = {role: self.get_source(role).load_tokenizer(args.chat_template) for role in ROLES}
        if command.plan_template is not None:
            plan = self.evaluation.override_flags(eval_prompt_template=command.plan_template)
            load_prompts(create_script_args(plan), self.tokenizers["trained"], show_example=False)
        self.cot_reward: Rewards | None = None
        if command.cot_reward:
            _, prompts = load_prompts(args, load_tokenizer(args), show_example=False)
            self.cot_reward = Rewards([command.cot_reward], [], prompts)

    def get_source(self, role: str) -> ModelSource:
        return ModelSource(self.models[role], self.command.trust_remote_code)

    def run(self) -> Record:
        """Write the results, and return the summary."""
        self.evaluate_models()
        summary = self.compare_outcomes()
        rows = self.build_problem_rows()
        if self.cot_reward and self.is_binary:
            self.compare_chains(self.cot_reward, summary, rows)
        write_rows(self.output_directory / PROBLEMS_FILE, rows)
        write_summary(self.output_directory, summary)  # so that a failure of a later stage does not lose these
        shifts = self.compare_tokens(summary)
        if self.command.sparsity:
            summary["update"] = self.compare_weights()
        write_summary(self.output_directory, summary)
        write_analysis_figure(self.output_directory / "analysis.png", summary, rows, shifts)
        return summary

    # Sampling -------------------------------------------------------------------------------------

    def evaluate(self, name: str, evaluation: Evaluation) -> list[Problem]:
        log_message(f"Evaluating {name}, with {self.command.samples:,} samples of each problem")
        evaluation = evaluation.override_flags(run_dir=str(self.output_directory / name))
        if self.uses_vllm:  # an engine returns its GPU memory only when its process exits
            with training_context():
                options: Any = ({}, torch.get_num_threads(), RemoteObject.create_scratch_directory())
                RemoteObject(EvaluationWorker, (evaluation,), *options).call("run")
        else:
            run_evaluation(evaluation)
            release_memory()
        full_sample_count = self.command.samples if self.cot_reward else self.command.shift_samples
        return read_problems(self.output_directory / name, full_sample_count)

    def get_base_chat_template(self) -> str | None:
        """The value of --chat-template that gives the base model the trained model's template."""
        template = self.tokenizers["trained"].chat_template
        if template == self.tokenizers["base"].chat_template:
            return self.command.chat_template
        if not template:
            return "none"
        path = self.output_directory / "chat_template.jinja"
        path.write_text(self.tokenizers["trained"].get_chat_template(), encoding="utf-8")
        return str(path)

    def evaluate_models(self) -> None:
        trained_problems = self.evaluate("trained", self.evaluation)
        self.precision = read_config(self.output_directory / "trained")["precision"]
        base = self.evaluation.override_flags(model=self.models["base"], chat_template=self.get_base_chat_template())
        base = base.override_flags(precision=self.precision, eval_prompts=len(trained_problems))
        problems = {"trained": trained_problems, "base": self.evaluate("base", base)}
        if self.command.noise_floor and has_binary_reward(trained_problems):
            resampled = base.override_flags(seed=(self.args.seed + 1) % 2**32)
            problems["base_resampled"] = self.evaluate("base_resampled", resampled)
        self.problems = dict(zip(problems, pair_problems(*problems.values())))
        self.is_binary = has_binary_reward(self.problems["base"] + self.problems["trained"])
        if (template := self.command.plan_template) is not None:
            for role, evaluation in zip(ROLES, (base, self.evaluation)):
                self.evaluate(f"{role}_with_plan", evaluation.override_flags(eval_prompt_template=template))

    # Comparisons ----------------------------------------------------------------------------------

    def count_correct(self, name: str) -> list[int]:
        return [problem.correct_count for problem in self.problems[name]]

    def score_chains(self, problem: Problem, reward: Rewards) -> list[float]:
        """1 for each sample whose answer and chain of thought are both correct. Only correct answers are checked."""
        correct = list(filter(is_correct, problem.samples))
        prompts = [decode_prompt(problem.first_row)] * len(correct)
        texts, ids = ([row[name] for row in correct] for name in ("completion", "completion_ids"))
        scores = reward(prompts, texts, ids, [0] * len(correct)) if correct else []
        if not all(score.is_verdict for score in scores):
            raise InputError(
                f"--cot-reward {self.command.cot_reward} must give every completion 0 or 1. Fix or remove it."
            )
        return [score.task for score in scores] + [0.0] * (len(problem.samples) - len(correct))

    def compare_chains(self, reward: Rewards, summary: Record, rows: list[Record]) -> None:
        """Add CoT-pass@k to `summary`, and each problem's count of valid chains to its row."""
        scores = {role: [self.score_chains(problem, reward) for problem in self.problems[role]] for role in ROLES}
        summary["cot_pass_at_k"] = outcomes.compare_pass_at_k(scores["base"], scores["trained"], compute_pass_at_k)
        for role in ROLES:
            for row, values in zip(rows, scores[role]):
                row[role]["cot_correct_count"] = sum(value >= 1 for value in values)

    def compare_outcomes(self) -> Record:
        summary: Record = {"kind": "analysis", "problem_count": len(self.problems["base"])}
        summary |= {"sample_count": self.command.samples, "temperature": self.command.temperature}
        summary |= {"top_p": self.command.top_p, "top_k": self.args.eval_top_k, "seed": self.args.seed}
        samples = {role: [problem.samples for problem in self.problems[role]] for role in ROLES}
        for role in ROLES:
            summary[role] = {
                "model": self.models[role],
                "truncated_fraction": fmean(row["truncated"] for rows in samples[role] for row in rows),
                "answer_entropy": None if self.is_agent else compute_mean_answer_entropy(self.problems[role]),
                "branching_factor": None,
            }
        # As in an evaluation, an unscored completion counts as 0, or as the lowest negative reward.
        lowest = min(0, *(row["reward"] or 0 for role in ROLES for rows in samples[role] for row in rows))
        rewards = [
            [fmean(lowest if row["reward"] is None else row["reward"] for row in rows) for rows in samples[role]]
            for role in ROLES
        ]
        summary["reward"] = outcomes.compare_means(*rewards)
        summary |= dict.fromkeys(["pass_at_k", "coverage", "noise_floor", "token_shift", "update"])
        if self.is_binary:
            base, trained = ([[float(is_correct(row)) for row in rows] for rows in samples[role]] for role in ROLES)
            summary["pass_at_k"] = outcomes.compare_pass_at_k(base, trained, compute_pass_at_k)
            summary["coverage"] = outcomes.compute_coverage(self.count_correct("base"), self.count_correct("trained"))
        if "base_resampled" in self.problems:
            summary["noise_floor"] = outcomes.compute_coverage(*map(self.count_correct, ("base", "base_resampled")))
        if self.command.plan_template is not None:
            original, modified = (
                {role: read_evaluation_metrics(self.output_directory / (role + suffix))["reward"] for role in ROLES}
                for suffix in ("", "_with_plan")
            )
            summary["plan"] = outcomes.compute_accuracy_changes(original, modified)
        return summary

    def build_problem_rows(self) -> list[Record]:
        return [
            trained.describe()
            | {
                "outcome": outcomes.classify_outcome(base.correct_count, trained.correct_count)
                if self.is_binary
                else None
            }
            | {"base": base.count_results(self.is_binary), "trained": trained.count_results(self.is_binary)}
            for base, trained in zip(self.problems["base"], self.problems["trained"])
        ]

    def create_probe(self, role: str) -> ModelProbe:
        release_memory()
        args = grpo.Args(
            model=self.models[role], precision=self.precision, micro_batch_tokens=self.args.micro_batch_tokens
        )
        limit = self.args.eval_max_new_tokens or self.args.max_new_tokens
        return ModelProbe(replace(args, trust_remote_code=self.command.trust_remote_code, max_new_tokens=limit))

    def compare_tokens(self, summary: Record) -> list[float]:
        """Add the results that need the models' logits to `summary`, and return each token's shift."""
        count, fractions = self.command.shift_samples, self.command.prefix_fractions
        samples = {role: [row for problem in self.problems[role] for row in problem.samples[:count]] for role in ROLES}
        vocabularies = [self.tokenizers[role].get_vocab() for role in ROLES]
        can_compare = bool(count) and vocabularies[0] == vocabularies[1]
        if count and not can_compare:
            log_message("note: the models have different vocabularies, so no token shifts are computed")
        probes: list[Record] = [{"prefix_fraction": fraction} for fraction in fractions]
        logprobs: dict[str, list[list[float]]] = {}  # of the trained model's completions
        for role in ROLES if count or fractions else ():
            probe = self.create_probe(role)
            if count:
                logprobs[role], sizes = probe.score_tokens(
                    samples[role], lambda logits, _: tokens.compute_branching_factor(logits)
                )
                summary[role]["branching_factor"] = tokens.compute_token_mean(samples[role], sizes)
            if can_compare and role == "base":
                logprobs[role], is_argmax = probe.score_tokens(
                    samples["trained"], lambda logits, targets: logits.argmax(1) == targets
                )
            for result, fraction in zip(probes, fractions):
                result[role] = probe.measure_contamination(self.problems["trained"], fraction)
            del probe  # only one model is in memory at a time
        if probes:
            summary["contamination"] = probes
        if not can_compare:
            return []
        values = (samples["trained"], logprobs["trained"], logprobs["base"], is_argmax)
        summary["token_shift"] = tokens.summarize_shifts(*values, self.tokenizers["trained"])
        rows = list(map(tokens.add_shifts, *values, strict=True))
        write_rows(self.output_directory / SAMPLES, rows)
        return [row["logprob_shifts"][index] for row in rows for index in tokens.list_sampled_indices(row)]

    def compare_weights(self) -> Record | None:
        def load_weights(model: str) -> dict[str, Any]:
            return dict(ModelSource(model, self.command.trust_remote_code).load_model(dtype="auto").named_parameters())

        release_memory()
        base, trained = (load_weights(self.models[role]) for role in ROLES)
        if not sparsity.has_same_shapes(base, trained):
            log_message("note: the models have different architectures, so their weights are not compared")
            return None
        log_message("Comparing the weights")
        device = PartialState().device
        update: Record = {"bfloat16": sparsity.measure_update(base, trained, torch.bfloat16, device), "float32": None}
        if initial := sparsity.find_initial_weights(self.models["base"], self.models["trained"]):
            base = base if initial == self.models["base"] else load_weights(initial)
            update["float32"] = sparsity.measure_update(base, trained, torch.float32, device)
        else:
            log_message("note: the run dithered its weights and has no model-0/, so float32 weights are not compared")
        return update
