"""The GPU report with --small on a CPU: its measurements, and that it continues after a part fails."""

import copy
import importlib
import os
import re
import time

import pytest
import torch
import transformers
import tyro

from benchmarks.measure import features, gpu_report, speed, workloads
from utils.sampler import TorchSampler


@pytest.fixture
def report():
    return gpu_report.Report(deadline=time.monotonic() + 600)


@pytest.fixture
def in_process_runner(monkeypatch):
    """A fresh interpreter spends seconds on imports, and the report starts ten."""

    def call_function(function, *arguments, timeout):
        return function(*arguments)

    def run_python(trial, arguments):
        script = importlib.import_module(arguments[0].removesuffix(".py").replace("/", "."))
        script.train(tyro.cli(script.Args, args=arguments[1:]))

    monkeypatch.setattr(speed, "run_in_fresh_process", call_function)
    monkeypatch.setattr(features.Trial, "run_python", run_python)


def parse_table(table):
    headings, _, *lines = (re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines())
    return [{name.strip(): cell.strip() for name, cell in zip(headings, line, strict=True)} for line in lines]


def test_main_reports_passed_and_skipped_parts_in_small_mode(in_process_runner, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "find_spec", lambda name: None)
    monkeypatch.setattr("sys.argv", ["gpu_report", "--small", "--out", str(tmp_path / "report.md")])
    with pytest.raises(SystemExit, match=r"^0$"):
        gpu_report.main()
    title, _, speed_table, _, findings = (tmp_path / "report.md").read_text().split("\n\n")
    assert title == "# PlainRL on 2 x 1 CPU threads"
    assert [row["Trainer"] for row in parse_table(speed_table)] == [
        "Unoptimised path, torch sampler",
        "+ packed rows and the fused head",
        "+ --sampler cuda-graph",
    ]
    for row in parse_table(speed_table):
        assert float(row["Sampler log-prob gap"]) < 1e-4
        assert row["Fraction of peak"] == "unknown"

    parts = {row["Part"]: row for row in parse_table(findings)}
    for feature in features.FEATURES:
        assert parts[feature.name]["Result"] == ("skipped" if feature.needs_vllm else "passed")
    assert parts["LoRA adapters in vLLM"]["Detail"] == "vLLM is not installed"
    for part in ("Partial rollouts", "Asynchronous RL"):
        assert float(re.search(r"gap is (.*)\.", parts[part]["Detail"])[1]) < 1e-4


def test_get_skip_reason_skips_multi_gpu_features_on_one_gpu():
    skip_reasons = [feature.get_skip_reason(gpu_count=1, has_vllm=True) for feature in features.FEATURES]
    assert skip_reasons == [None, None] + ["it needs 2 GPUs, and torch sees 1"] * 3


@pytest.fixture
def trial(tmp_path):
    task = features.create_task(tmp_path / "task")
    return features.Trial(task, tmp_path / "run", tmp_path / "log", deadline=time.monotonic() + 600)


@pytest.mark.parametrize("flags", [{}, dict(lora_rank=8, lora_alpha=32)])
def test_check_sampler_gap_fails_with_stale_weights(flags, trial, in_process_runner, monkeypatch):
    class StaleSampler(TorchSampler):
        def __init__(self, model, *arguments):
            super().__init__(copy.deepcopy(model), *arguments)

    monkeypatch.setattr("grpo.TorchSampler", StaleSampler)
    with pytest.raises(features.TrialError, match="sampler_logprob_gap is"):
        features.check_sampler_gap(trial.train(steps=2, **flags))


def test_trial_reports_first_error_and_times_out_at_deadline(trial):
    with pytest.raises(features.TrialError, match=r"^ZeroDivisionError: division by zero$"):
        trial.run_python(["-c", "1 / 0"])
    trial.deadline = time.monotonic()
    with pytest.raises(features.TrialError, match="timed out"):
        trial.run_python(["-c", "import time; time.sleep(600)"])


@pytest.mark.parametrize(
    "function, argument, timeout, line",
    [
        (int, "x", 60, "ValueError: invalid literal"),
        (os._exit, 9, 60, "the process exited with status 9"),
        (time.sleep, 600, 1, "timed out after 1 s"),
    ],
)
def test_run_part_records_failure_and_runs_next_part(function, argument, timeout, line, report):
    assert report.run_part("First", timeout, function, argument) is None
    assert report.run_part("Second", 60, abs, -3) == 3
    assert report.failed and f"| First | **failed** | {line}" in report.format_markdown(None)


def test_report_escapes_error_text_in_table_cell(report):
    report.fail("Part", "a | b\n<img>")
    assert parse_table(speed.format_table(report.findings))[0]["Detail"] == r"a \| b &lt;img&gt;"


def test_run_part_skips_after_deadline(report):
    report.deadline = time.monotonic()
    assert report.run_part("Late", 60, abs, -3) is None
    detail = "the deadline has passed; increase --minutes"
    assert report.findings == [{"Part": "Late", "Result": "skipped", "Detail": detail}]


def test_run_tests_lists_failed_tests(report, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_two.py").write_text("def test_good(): pass\ndef test_bad(): assert False\n")
    report.run_tests([tmp_path / "test_two.py"], tmp_path / "tests.log", timeout=60)
    assert "| GPU tests | **failed** | 1 passed, 1 failed. See tests.log for test_bad. |" in report.format_markdown(
        None
    )


@pytest.mark.parametrize(
    "gigabytes, precision, micro_batch_tokens, prompt_count",
    [
        (15.8, "float32", 512, 2),
        (24, "bfloat16", 2048, 8),
        (42, "bfloat16", 8192, 32),
        (150, "bfloat16", 16384, 32),
    ],
)
def test_choose_workload_sizes_scales_with_gpu_memory(gigabytes, precision, micro_batch_tokens, prompt_count):
    sizes = gpu_report.choose_workload_sizes(gigabytes * 1e9, precision)
    assert (sizes["micro_batch_tokens"], sizes["prompts_per_step"]) == (micro_batch_tokens, prompt_count)
    assert sizes["prompt_tokens"] + sizes["max_new_tokens"] <= micro_batch_tokens


def test_compute_update_throughput_matches_model_parameter_count():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen2Config(**workloads.QWEN_05B))
    body = sum(weight.numel() for weight in model.model.layers.parameters() if weight.dim() == 2)
    head = model.lm_head.weight.numel()
    attention = 24 * 896 * 1152**2
    tflops = 6 * 64 * (body * 1152 + head * 1024 + attention) / 2 / 1e12

    step = {"time/step": 7, "time/generate": 5, "generated_tokens": 64 * 1024}
    run = {"steps": [step], "memory": 0, "on": "NVIDIA H200", "precision": "bfloat16"}
    workload_and_shape = workloads.WORKLOADS["gpu-long"], workloads.QWEN_05B
    assert speed.compute_update_throughput([run], *workload_and_shape) == (pytest.approx(tflops), f"{tflops / 989:.0%}")
    assert speed.compute_update_throughput([run | {"precision": "float32"}], *workload_and_shape)[1] == "unknown"
