"""The claims benchmark: its definitions, runs, searches and verdicts, and its tables in the manual."""

import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from scipy import stats

import plainrl.cli
import toy
from benchmarks.measure import claim_runs, claim_verdicts, claims
from benchmarks.measure.claim_list import CLAIMS, METHODS, SEARCHES, Claim
from benchmarks.measure.claim_runs import CURVE_METRICS, Run
from benchmarks.measure.claim_setups import LEARNING_RATES, SEARCH_SEEDS, SEEDS, SETUPS, Setup, get_prompts_per_step
from benchmarks.measure.claim_tables import format_cells, format_verdict_tables
from plainrl import InputError
from plainrl.data.tasks import get_task
from plainrl.experiments.comparisons import Difference

PUBLISHED_RESULTS = toy.ROOT / "benchmarks" / "results" / "claims.jsonl"
CLAIMS_PAGE = toy.ROOT / "docs" / "claims.md"


def test_claims_use_every_method_and_setup_with_disjoint_search_seeds():
    assert {name for claim in CLAIMS for name in (claim.method, claim.baseline)} == {*METHODS, *SEARCHES}
    assert {claim.setup for claim in CLAIMS} == set(SETUPS)
    assert set(SEARCH_SEEDS).isdisjoint(SEEDS)


def test_every_claim_has_equal_prompts_per_step():
    commands = METHODS | {name: METHODS[search.method] for name, search in SEARCHES.items()}
    for claim in CLAIMS:
        expected = get_prompts_per_step(claim.setup, commands[claim.baseline])
        assert get_prompts_per_step(claim.setup, commands[claim.method]) == expected, claim


@pytest.mark.parametrize(
    "setup, command, expected",
    [
        ("main", "grpo", 24),
        ("long", "grpo", 4),
        ("long", "grpo --prompts-per-step 7 --group-size 2", 7),
        ("main", "grpo --prompts-per-step=9", 9),
    ],
)
def test_get_prompts_per_step_uses_last_flag(setup, command, expected):
    assert get_prompts_per_step(setup, command) == expected


def test_claims_page_does_not_count_verdicts():
    page = " ".join(CLAIMS_PAGE.read_text(encoding="utf-8").split())
    assert re.findall(r"\d+ (?:claims|rows|holds?|(?:\w+ )?(?:is|are) (?:reversed|within|inconclusive))\b", page) == []


def test_claims_page_has_row_or_reason_for_every_paper():
    untested = CLAIMS_PAGE.read_text(encoding="utf-8").partition("## Without a row")[2].replace(",", " ").split()
    assert [name for name in plainrl.paths.PAPERS if (name in METHODS) == (name in untested)] == []


@pytest.mark.parametrize("name", ["one_example", "few_problems"])
def test_small_dataset_contains_only_training_problems(name):
    rows = {row["prompt"]: row for row in get_task("chains").load_rows()}
    assert all(row.items() <= rows[row["prompt"]].items() for row in toy.read_log(toy.ROOT / "examples" / "lab", name))


def test_execute_run_replays_successes_and_samples_final_model(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["plainrl"])
    monkeypatch.chdir(toy.ROOT)
    small_flags = f"{SETUPS['main'].flags} --steps 1 --eval-prompts 20 --dataset examples/lab/few_problems.jsonl"
    monkeypatch.setitem(SETUPS, "small", Setup(small_flags, "grpo"))
    record = claim_runs.execute_run(
        Run("small", METHODS["RLEP"], 1e-3, 1), [*CURVE_METRICS, "helped_fraction", "pass@8"]
    )
    assert record["updates"] == 2 and record["tokens"][0] == 0 < record["tokens"][1]
    assert 0 < record["helped_fraction"][-1] <= 0.2 and 0 < record["pass@8"][-1] < 1
    with pytest.raises(SystemExit, match=r"(?s)--stepz.*failed"):
        claim_runs.execute_run(Run("small", "grpo --stepz 1", 1e-3, 1), CURVE_METRICS)


def test_build_curves_returns_one_point_per_evaluation():
    rows = [{"step": step, "generated_tokens": 10 * step, "entropy": step} for step in range(5)]
    for step in (0, 2, 4):
        rows[step]["score"] = step / 10
    del rows[3]["entropy"]  # as in a supervised step
    curves = claim_runs.build_curves(rows, "score", {"entropy": "entropy"})
    assert curves == {"accuracy": [0, 0.2, 0.4], "tokens": [0, 30, 100], "entropy": [1, 1.5, 4]}


def create_record(command="grpo", **curves):
    return {"command": command, "updates": 1} | dict.fromkeys(CURVE_METRICS, (1, 2)) | curves


def test_unequal_prompts_per_step_get_no_verdict():
    method_runs = [create_record("grpo --prompts-per-step 96", accuracy=[value]) for value in (0.9, 0.91, 0.92)]
    baseline_runs = [create_record(accuracy=[0.5])] * 3
    claim = Claim("A", "higher", "accuracy", "B", equal_tokens=False)
    [finding] = claim_verdicts.evaluate_claims([claim_verdicts.Comparison(claim, method_runs, baseline_runs)])
    assert finding.verdict == "none: unequal prompts per step"
    assert format_cells(finding)["Prompts"] == "96/24"


@pytest.mark.parametrize(
    "metric, values, heading, expected",
    [
        ("accuracy", (0.7, 0.6), "Accuracy", "70.0/60.0"),
        ("pass@8", (0.268, 0.294), "Pass@8", "26.8/29.4"),
        ("length", (9.5, 11), "Length", "9.5/11.0"),
        ("decoding_passes", (8, 17), "Passes", "8.0/17.0"),
    ],
)
def test_format_cells_shows_both_sides_of_tested_metric(metric, values, heading, expected):
    method_run = create_record(accuracy=[0.7]) | {metric: [values[0]]}
    baseline_run = create_record(accuracy=[0.6]) | {metric: [values[1]]}
    comparison = claim_verdicts.Comparison(Claim("A", "higher", metric, "B"), [method_run], [baseline_run])
    cells = format_cells(claim_verdicts.Finding(comparison, create_difference(1, 1), "holds"))
    assert (cells[heading], cells["Accuracy"]) == (expected, "70.0/60.0")


def test_find_confound_detects_identical_runs():
    run = create_record()
    claim = Claim("A", "higher", "accuracy", "B")
    assert claim_verdicts.Comparison(claim, [run, run], [run, run]).find_confound() == "never acts"
    assert claim_verdicts.Comparison(claim, [run, run], [run, run | {"entropy": (1, 3)}]).find_confound() is None


def create_difference(mean, error):
    return Difference(mean, error, degrees_of_freedom=7, seeds=8, paired=True, comparisons=1)


@pytest.mark.parametrize(
    "direction, mean, error, expected",
    [
        ("higher", 9, 1, "holds"),
        ("lower", 9, 1, "reversed"),
        ("lower", -2, 0.5, "holds, within 5"),
        ("higher", 1, 1, "within 5"),
        ("higher", 1, 2, "cannot tell"),
        ("no lower", 9, 4, "holds"),
        ("no lower", -4, 1, "cannot tell"),
        ("no lower", -9, 1, "reversed"),
    ],
)
def test_get_verdict_follows_confidence_interval(direction, mean, error, expected):
    assert (
        claim_verdicts.get_verdict(Claim("A", direction, "accuracy", "B"), create_difference(mean, error)) == expected
    )


def test_adjust_intervals_matches_scipy_benjamini_hochberg():
    effect_sizes = [9, 3.5, 3.3, 3.2, 2.6, 2.4, 1, 0.5, 0.2, 0.1]  # in standard errors, which are too wide for "within"
    rows = [Claim("A", "higher", "accuracy", "B")] * len(effect_sizes)
    intervals = claim_verdicts.adjust_intervals(
        rows, [create_difference(10 * effect_size, 10) for effect_size in effect_sizes]
    )
    expected = stats.false_discovery_control(2 * stats.t.sf(effect_sizes, 7)) <= 0.05
    assert [bool(interval.direction) for interval in intervals] == list(expected) and sum(expected) == 4


@pytest.fixture
def executed_runs(monkeypatch):
    """Stub training with known scores. The middle learning rate is best on SEARCH_SEEDS, and the highest on SEEDS."""
    executed_runs = []
    offsets = {"dapo": 0.2, "gspo": 0.2, "cispo": -0.2, "distill --method kdrl --teacher-coef 0.2": 0.1}

    def execute_run(run, metrics):
        executed_runs.append(run)
        best_learning_rate = LEARNING_RATES[1] if run.seed in SEARCH_SEEDS else LEARNING_RATES[-1]
        noise = 0.001 * random.Random(f"{run.command} {run.seed}").randrange(7)
        offset = offsets.get(run.command, offsets.get(run.command.split()[0], 0))
        score = 0.5 + offset + 0.1 * (run.rate == best_learning_rate) + noise
        record = run._asdict() | {metric: [0.1, score] for metric in metrics}
        record["tokens"] = [0, 2000 if run.command.startswith(("dapo", "treerl")) else 1000]
        return record | {"updates": 2 if run.command.startswith("rloo") else 1, "version": "a"}

    monkeypatch.setattr(claim_runs, "execute_run", execute_run)
    monkeypatch.setattr(claims, "create_process_pool", ThreadPoolExecutor)
    return executed_runs


def test_main_gives_no_verdict_to_confounded_rows(executed_runs, tmp_path, capsys):
    methods = ("RLOO", "Lite PPO", "DAPO", "treerl", "GSPO", "CISPO")
    claims.main(methods, tmp_path / "results.jsonl", picture=tmp_path / "a.png")
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if "±" in line]
    assert [(row[0], row[-1]) for row in rows] == [
        ("RLOO", "none: unequal updates"),
        ("Lite PPO", "within 5"),
        ("DAPO", "holds"),  # the claim at equal groups per update
        ("treerl", "none: unequal tokens"),
        ("GSPO", "holds"),
        ("CISPO", "reversed"),
    ]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_main_selects_shared_learning_rate_on_search_seeds(executed_runs, tmp_path):
    claims.main(("KDRL, searched",), tmp_path / "results.jsonl")
    final = {(run.command, run.rate) for run in executed_runs if run.seed in SEEDS}
    assert final == {
        (METHODS["token GRPO"], LEARNING_RATES[1]),
        ("distill --method kdrl --teacher-coef 0.2", LEARNING_RATES[1]),
    }


def test_main_shares_baselines_and_executes_only_missing_runs(executed_runs, tmp_path):
    path = tmp_path / "results.jsonl"
    claims.main(("REINFORCE++",), path)
    claims.main(("REINFORCE++", "Lite PPO"), path)
    assert len(executed_runs) == len(set(executed_runs)) == len(LEARNING_RATES) * len(SEARCH_SEEDS) + 3 * len(SEEDS)
    *remaining_records, _ = [json.loads(line) | {"version": "old"} for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(record) + "\n" for record in remaining_records))
    with pytest.raises(InputError, match="changed between the seeds of Lite PPO"):
        claims.main(("Lite PPO",), path)
    assert executed_runs[-1] == executed_runs[-2]


def test_main_rejects_unknown_row_and_invalid_record(tmp_path):
    with pytest.raises(InputError, match="no row 'dapo'"):
        claims.main(("dapo",), tmp_path / "results.jsonl")
    (tmp_path / "results.jsonl").write_text('{"command": "grpo", "ra')
    with pytest.raises(InputError, match=r"line 1 of .* is not a valid record"):
        claims.main(("DAPO",), tmp_path / "results.jsonl")


def test_claims_page_matches_published_results():
    store = claim_runs.ResultStore(PUBLISHED_RESULTS, pool=None)  # without a pool, a missing run fails the test
    findings = claim_verdicts.evaluate_claims([claims.run_comparison(claim, store) for claim in CLAIMS])
    page = CLAIMS_PAGE.read_text(encoding="utf-8")
    assert [key for key, table in format_verdict_tables(findings).items() if table not in page] == []
