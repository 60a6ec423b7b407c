"""The assignment's grader accepts the solution, rejects the blank, and names each planted mistake."""

import importlib
import re
import runpy
import shutil
import sys
import types
from dataclasses import replace
from pathlib import Path

import pytest

import forks
from examples.assignment.teacher import generate_handout
from plainrl.data.tasks import chains

STUDENT = generate_handout.STUDENT_DIRECTORY
SOLUTION = generate_handout.SOLUTION.read_text()
PYTEST = Path(pytest.__file__).with_name("__main__.py")
SHIFT = "logits[:, -length - 1 : -1]"
CLIPPED = "ratio.clamp(1 - clip, 1 + clip)"
MINIMUM = f"torch.minimum(ratio * weights, {CLIPPED} * weights)"
BASELINE = "(rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)"
STD = "rewards.std(1, keepdim=True)"
# The function's number, a text in the solution, its replacement, and the start of the grader's message.
MISTAKES = [
    (1, SHIFT, "logits[:, -length:]", "Off-by-one shift: the logits are one position late"),
    (1, SHIFT, "logits[:, -length - 2 : -2]", "Off-by-one shift: the logits are one position early"),
    (1, "length = mask", "logits, ids = logits[:, :-1], ids[:, :-1]; length = mask", "Off-by-one shift: the result"),
    (1, "return logprobs * mask", "return logprobs", "Missing mask"),
    (1, ".log_softmax(2)", "", "Missing normalisation"),
    (1, ".log_softmax(2)", ".softmax(2)", "Missing logarithm"),
    (1, ".log_softmax(2)", ".softmax(2).log()", "Underflow"),
    (1, ".log_softmax(2)", ".log_softmax(1)", "Wrong values."),
    (1, "return logprobs * mask", "return logprobs.detach() * mask", "Missing gradient"),
    (2, "-advantages.detach()[:, None] * log", "advantages.detach()[:, None] * log", "Wrong sign"),
    (2, "-advantages.detach()[:, None] * log", "-advantages[:, None] * log", "Missing detach: `advantages`"),
    (2, "[:, None] * logprobs * mask", "[:, None] * logprobs", "Missing mask"),
    (2, "[:, None] * logprobs * mask", " * (logprobs * mask).sum(1)", "Wrong shape"),
    (3, BASELINE, "rewards.mean(1, keepdim=True)", "The baseline includes"),
    (3, BASELINE, "rewards.mean()", "Wrong axis"),
    (3, "(rewards.shape[1] - 1)", "rewards.shape[1]", "The baseline divides by G"),
    (3, "return rewards - baselines", "return baselines", "This is the baseline itself"),
    (3, "return rewards - baselines", "return rewards.sub_(baselines)", "An argument was modified"),
    (3, "return rewards - baselines", "rewards - baselines", "Wrong type"),
    (4, STD, "rewards.std()", "Wrong axis"),
    (4, STD, "1", "Missing division"),
    (4, STD, "rewards.var(1, keepdim=True)", "The divisor is the variance"),
    (4, STD, "rewards.std(1, keepdim=True, correction=0)", "The std is the population's"),
    (4, f"{STD} + 1e-6", STD, "Missing epsilon"),
    (4, f"{STD} + 1e-6", "(rewards.var(1, keepdim=True) + 1e-6).sqrt()", "Wrong epsilon"),
    (5, "old_logprobs.detach()", "old_logprobs", "Missing detach: `old_logprobs`"),
    (5, "weights = advantages.detach()", "weights = advantages", "Missing detach: `advantages`"),
    (5, f"{MINIMUM} * mask", MINIMUM, "Missing mask"),
    (5, MINIMUM, "ratio * weights", "Missing clip"),
    (5, MINIMUM, f"{CLIPPED} * weights", "Missing minimum"),
    (5, "torch.minimum", "torch.maximum", "Minimum and maximum are swapped"),
    (5, MINIMUM, f"torch.minimum(ratio, {CLIPPED}) * weights", "The minimum is taken before"),
    (5, "logprobs - old_logprobs.detach()", "old_logprobs.detach() - logprobs", "The ratio is inverted"),
    (6, "ref_logprobs.detach()", "ref_logprobs", "Missing detach: `ref_logprobs`"),
    (6, "ref_logprobs.detach() - logprobs", "logprobs - ref_logprobs.detach()", "The direction is reversed"),
    (6, "- logprobs) * mask", "- logprobs)", "Missing mask: k1"),
    (6, ".square() / 2", ".square()", "Missing factor"),
    (6, "- 1 - log_ratio", "- 1 + log_ratio", "Wrong sign of the last term"),
    (7, "(token_losses * mask)", "token_losses", "Missing mask: losses"),
    (7, ".sum() / len(batch_mask)", ".mean()", "Mean over micro-batches"),
    (7, "/ batch_mask.sum()", "/ mask.sum()", "Mean over micro-batches"),
    (7, "/ batch_mask.sum()", "/ mask.sum() * len(mask) / len(batch_mask)", "Mean over micro-batches"),
    (7, "(len(batch_mask) * max_length)", "(len(mask) * max_length)", "Mean over micro-batches"),
    (7, "(len(batch_mask) * max_length)", "batch_mask.numel()", "The denominator uses the padded length"),
    (7, "(sums / mask.sum(1)).sum() / len(batch_mask)", "sums.sum() / batch_mask.sum()", "This is the token loss"),
    (8, "values.detach() * mask", "values.detach()", "Missing mask: `values`"),
    (8, "rewards * mask +", "rewards +", "Missing mask: `rewards`"),
    (8, "values.detach() * mask", "values * mask", "Missing detach: `values`"),
    (8, "gamma * next_values", "gamma * values", "Off-by-one shift: delta"),
    (8, "+= gamma * gae_lambda *", "+= gamma *", "Missing gae_lambda"),
    (8, "+= gamma * gae_lambda *", "+= gae_lambda *", "Missing gamma"),
    (8, "reversed(range(mask.shape[1] - 1))", "range(mask.shape[1] - 1)", "Wrong loop order"),
    (8, "return advantages\n", "return deltas\n", "Missing recursion"),
    (8, "return advantages\n", "return advantages + values\n", "These are the returns"),
]


def install_functions(source, monkeypatch):
    module = types.ModuleType("functions")
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, "functions", module)


def grade_source(source, monkeypatch):
    """Return the message of each failing test of the grader, by the function's number."""
    install_functions(source, monkeypatch)
    messages = {}
    for name, test in runpy.run_path(str(STUDENT / "test_functions.py")).items():
        if name.startswith("test_"):
            try:
                test()
            except pytest.fail.Exception as failure:
                messages[int(name.split("_")[1])] = str(failure)
    return messages


@pytest.fixture
def handout(tmp_path):
    return shutil.copytree(STUDENT, tmp_path / "handout")


@pytest.fixture
def experiments(monkeypatch):
    """The module experiments.py, with the solution as functions.py."""
    install_functions(SOLUTION, monkeypatch)
    monkeypatch.syspath_prepend(STUDENT)
    yield importlib.import_module("experiments")
    for name in ("experiments", "configurations", "training", "task"):
        sys.modules.pop(name, None)


def test_generated_files_are_current():
    assert (STUDENT / "functions.py").read_text() == generate_handout.remove_function_bodies(SOLUTION)
    for path in generate_handout.LAB_MODEL.iterdir():
        assert (STUDENT / "model" / path.name).read_bytes() == path.read_bytes()


def test_handout_has_no_solution_line_or_project_import():
    text = "".join(path.read_text() for pattern in ("*.py", "*.md") for path in STUDENT.glob(pattern))
    blank_lines = (STUDENT / "functions.py").read_text().splitlines()
    solution_lines = [line.strip() for line in SOLUTION.splitlines() if line not in blank_lines]
    assert solution_lines and [line for line in solution_lines if len(line) > 30 and line in text] == []
    assert not re.search(r"(from|import) (plainrl|utils|examples)\b", text)


def test_pytest_fails_blank_and_passes_solution_outside_repository(handout):
    output = forks.run_python_file(PYTEST, handout, succeeds=False, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "8 failed" in output and "compute_gae is not implemented" in output
    (handout / "functions.py").write_text(SOLUTION)
    assert "8 passed" in forks.run_python_file(PYTEST, handout, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@pytest.mark.parametrize(("number", "old", "new", "expected"), MISTAKES, ids=[f"{m[0]} {m[3]}" for m in MISTAKES])
def test_planted_mistake_fails_one_test_with_expected_message(number, old, new, expected, monkeypatch):
    assert SOLUTION.count(old) == 1
    messages = grade_source(SOLUTION.replace(old, new), monkeypatch)
    assert list(messages) == [number] and messages[number].startswith(expected), messages


def test_experiments_print_a_row_for_each_configuration(experiments, monkeypatch, capsys):
    training = importlib.import_module("training")
    monkeypatch.setattr(training, "EVAL_PROBLEMS", training.EVAL_PROBLEMS[:8])
    monkeypatch.setattr(training, "PROMPTS_PER_STEP", 2)
    monkeypatch.setattr(training, "MICRO_BATCH_SIZE", 10)
    configurations = importlib.import_module("configurations").EXPERIMENTS.values()
    for experiment in configurations:
        for label, config in experiment.items():
            experiment[label] = replace(config, steps=min(config.steps, 1), epochs=min(config.epochs, 2))
    monkeypatch.setattr(sys, "argv", ["experiments.py", "--seeds", "1"])
    experiments.main()
    output = capsys.readouterr().out
    answers = generate_handout.SOLUTION.with_name("answers.md").read_text()
    for label in (label for experiment in configurations for label in experiment):
        assert re.search(rf"^\| {re.escape(label)}( \| -?\d+\.\d\d){{4}} \|$", output, re.M)
        assert f"| {label} |" in answers


def test_experiments_name_the_unimplemented_function(experiments, monkeypatch):
    install_functions((STUDENT / "functions.py").read_text(), monkeypatch)
    monkeypatch.setattr(sys, "argv", ["experiments.py", "length"])
    with pytest.raises(SystemExit, match="is not implemented in functions"):
        experiments.main()


def test_format_mean_reports_standard_error(experiments):
    assert experiments.format_mean([1.0, 3.0]) == "2.00 ± 1.00"


def test_task_agrees_with_lab_task(experiments):
    task = importlib.import_module("task")
    problem = task.create_problem(7, ("*5", "+3", "*2"))
    assert problem.solution == chains.to_row((7, ("*5", "+3", "*2")))["demonstration"]
    assert task.is_correct(problem, "7 *5 = 12 = 12 +3 = 15 *2 = 7")
    assert not task.is_correct(problem, "7 *5 = 1 = 12 +3 = 15 *2 = 7")


@pytest.mark.slow
def test_largest_effects_in_answer_key_hold_on_another_seed(experiments):
    configurations = importlib.import_module("configurations").EXPERIMENTS
    train_policy = importlib.import_module("training").train_policy

    def measure_difference(experiment, metric, first, second):
        values = [train_policy(configurations[experiment][label], 6).metrics[metric] for label in (first, second)]
        return values[0] - values[1]

    accuracy = "accuracy %"
    assert measure_difference("baselines", accuracy, "leave-one-out, rewards 10/11", "no baseline, rewards 10/11") > 10
    assert measure_difference("length", "length", "sequence, rewards -1/0", "sequence, rewards 0/1") > 2
    assert measure_difference("clipping", "KL", "rate 1e-3, 8 epochs, no clip", "rate 1e-3, 8 epochs, clip 0.2") > 1
    assert measure_difference("hacking", accuracy, "bonus 0.5, KL 1", "bonus 0.5") > 30
