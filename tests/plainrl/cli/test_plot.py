"""Curves, summaries, fits and intervals, on run directories with known values."""

import csv
import json
import math
import random

import matplotlib
import pytest
from matplotlib.font_manager import fontManager
from matplotlib.image import imread

from plainrl import InputError
from plainrl.cli import plot
from plainrl.experiments import figures, fits
from plainrl.experiments.experiments import find_experiments
from plainrl.experiments.summary import format_mean_with_interval


def write_run(directory, final_score, script="grpo.py", last_step=4, source="", record=(), tokens=100, **args):
    directory.mkdir(parents=True)
    args = dict(seed=1, steps=4, kl_coef=0.0, clip=0.2, run_dir=str(directory), exp_name=script[:-3]) | args
    (directory / "config.json").write_text(json.dumps({"script": script, "args": args, **dict(record)}))
    (directory / script).write_text(source)
    rows = [{"step": 0, "eval/reward": 0}] + [
        {"step": step, "reward": step / 10, "entropy": None, "generated_tokens": tokens, "time/step": 2.0}
        | ({} if step % 2 else {"eval/reward": final_score * step / 4})
        for step in range(1, last_step + 1)
    ]
    (directory / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_seeds(directory, final_scores, **settings):
    for seed, final_score in enumerate(final_scores, 1):
        write_run(directory / f"seed-{seed}", final_score, seed=seed, **settings)


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def get_labels(directory):
    return [experiment.label for experiment in find_experiments([directory])[0]]


def test_summary_follows_sweep_order_and_reports_significance(tmp_path):
    write_seeds(tmp_path / "z", [0.5, 0.6, 0.7])
    write_seeds(tmp_path / "b", [0.55, 0.6, 0.8], kl_coef=0.1)
    write_seeds(tmp_path / "a", [0.1, 0.12, 0.14], kl_coef=5)
    (tmp_path / "sweep.json").write_text(json.dumps({name: "grpo.py" for name in "zba"} | {"c": "later.py"}))
    (tmp_path / "a" / "seed-3.failed").write_text("grpo.py (seed 3): out of memory")  # after its final score
    plot.plot_runs((tmp_path,), metrics=("eval/reward",), fit=("compute",))
    text = (tmp_path / "summary.md").read_text()
    first, second, third = text.splitlines()[2:5]
    assert first.startswith("| kl_coef=0.0 | 4 | 3 | 0.600 ± 0.248 |")
    assert "+0.050 ± 0.179" in second and "cannot tell: about" in second and "comparisons (2)" in text
    assert "-0.480 ± 0.287" in third and "lower" in third
    assert all(note in text for note in ("out of memory", "Not started: later.py", "No compute fit for kl_coef=5"))
    assert all(imread(tmp_path / f"curves_{axis}.png").std() > 0.05 for axis in ("steps", "tokens", "time"))
    assert (tmp_path / "curves_time.pdf").read_bytes().startswith(b"%PDF")
    row = read_csv(tmp_path / "summary.csv")[2]
    assert (float(row["difference"]), float(row["difference_margin"])) == pytest.approx((-0.48, 0.287), abs=1e-3)
    last = {"experiment": "kl_coef=5", "seed": "3", "step": "4", "tokens": "400", "time": "8.0", "eval/reward": "0.14"}
    assert read_csv(tmp_path / "curves.csv")[-1] == last


def test_figure_shows_mean_and_range_over_seeds(tmp_path):
    write_seeds(tmp_path, [0.2, 0.4, 0.9])
    [panel] = figures.create_figure(find_experiments([tmp_path])[0], ["eval/reward"], "tokens").axes
    assert panel.lines[-1].get_xydata().ravel().tolist() == pytest.approx([0, 0, 200, 0.25, 400, 0.5])
    assert {y for x, y in panel.collections[0].get_paths()[0].vertices if x == 400} == {0.2, 0.9}


def test_plot_reports_unfinished_corrupt_and_duplicate_runs(tmp_path):
    write_seeds(tmp_path / "a", [0.8, 0.5])
    write_seeds(tmp_path / "b", [0.4, 0.2], clip=0.3, last_step=3)
    write_run(tmp_path / "b" / "again", 0.9, clip=0.3, last_step=2)
    write_run(tmp_path / "c", 0, clip=0.4, last_step=0)
    (tmp_path / "c" / "metrics.jsonl").write_text("")
    with (tmp_path / "b" / "seed-1" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "rew')
    (tmp_path / "stray").mkdir()
    (tmp_path / "stray" / "metrics.jsonl").touch()
    plot.plot_runs((tmp_path,), x=("steps",), metrics=("reward",))
    text = (tmp_path / "summary.md").read_text()
    assert "| clip=0.3 | 2 | 2 | 0.150" in text and "-0.175 ± 0.318 at step 2" in text and "| none |" in text
    assert all(note in text for note in ("seed 2, at step 3 of 4", "again repeats", "no readable config"))


def get_verdict(directory, **options):
    plot.plot_runs((directory,), x=(), **options)
    return read_csv(directory / "summary.csv")[1]["verdict"]


@pytest.mark.parametrize("options", [{}, dict(at=4), dict(by="tokens", at=400), dict(area=True, at=4)], ids=str)
@pytest.mark.parametrize("failure", ["stopped", "nan", "no_rows", "no_config", "no_directory"])
@pytest.mark.parametrize("name, owner", [("a", "the baseline's "), ("b", "")])
def test_summary_gives_no_verdict_if_a_seed_has_no_score(name, owner, failure, options, tmp_path):
    write_seeds(tmp_path / "a", [0.5, 0.51, 0.49])
    write_seeds(tmp_path / "b", [0.7, 0.72, 0.7], clip=0.3)
    assert get_verdict(tmp_path, **options) == "higher"
    run_directory = tmp_path / name / "seed-4"
    if failure == "no_directory":
        run_directory.with_suffix(".failed").write_text("exit status 1")
    else:
        last_step = 2 if failure == "stopped" else 4
        clip = 0.2 if name == "a" else 0.3
        write_run(run_directory, math.nan if failure == "nan" else 0, seed=4, clip=clip, last_step=last_step)
    if file_name := {"no_rows": "metrics.jsonl", "no_config": "config.json"}.get(failure):
        (run_directory / file_name).write_text("")
    assert get_verdict(tmp_path, **options) == f"no verdict: {owner}seed 4 failed or stopped early"
    assert "| 3 of 4 |" in (tmp_path / "summary.md").read_text()
    assert [row["difference"] for row in read_csv(tmp_path / "summary.csv")] == ["", ""]


def test_summary_compares_failed_seeds_only_at_a_requested_step(tmp_path):
    write_seeds(tmp_path / "a", [0.5, 0.51, 0.49])
    write_seeds(tmp_path / "b", [0.7, 0.72, 0.7], clip=0.3, last_step=3)
    (tmp_path / "b" / "seed-2.failed").write_text("the model has diverged")
    assert get_verdict(tmp_path, fit=("entropy",)) == "no verdict: seed 2 failed or stopped early"
    assert "No entropy fit for clip=0.3: some seeds failed" in (tmp_path / "summary.md").read_text()
    assert get_verdict(tmp_path, at=2) == "higher"


@pytest.mark.parametrize("baseline_tokens", [None, 100])
def test_plot_rejects_an_axis_that_a_run_does_not_log(baseline_tokens, tmp_path):
    write_run(tmp_path / "a", 0.5, tokens=baseline_tokens)
    write_run(tmp_path / "b", 0.5, tokens=None, steps=2, last_step=2)
    for options in (dict(by="tokens"), dict(x=("tokens",))):
        with pytest.raises(InputError, match=r"tokens cannot be used, since steps=\d has logged no generated tokens"):
            plot.plot_runs((tmp_path,), **options)
    plot.plot_runs((tmp_path,), metrics=("reward",))
    assert {path.name for path in tmp_path.glob("*.png")} == {"curves_steps.png", "curves_time.png"}
    assert [read_csv(tmp_path / "curves.csv")[-1][name] for name in ("step", "tokens")] == ["2", ""]


@pytest.mark.filterwarnings("error")
def test_plot_uses_fallback_fonts_and_reports_missing_characters_once(tmp_path, capsys, monkeypatch):
    """Of matplotlib's own fonts, STIX has U+23E2 and the default has not. None has Chinese characters."""
    bundled_fonts = [font for font in fontManager.ttflist if font.fname.startswith(matplotlib.get_data_path())]
    monkeypatch.setattr(fontManager, "ttflist", bundled_fonts)
    write_run(tmp_path / "a", 0.5)
    plot.plot_runs((tmp_path,), x=("steps",), metrics=("reward",), labels=("\u23e2 请思考",))
    [line] = capsys.readouterr().err.splitlines()
    assert "no installed font has '请思考'" in line


@pytest.mark.parametrize(
    "first, second",
    [
        (dict(), dict(extra_flag=1)),
        (dict(judge_model="lenient"), dict(judge_model="strict")),
        ({"record": {"digests": {}}}, {"record": {"digests": {"grpo.compute_advantages (replaced)": "a"}}}),
        (
            {"precision": "float32"},
            {"precision": "float32", "record": {"changes": [{"after_step": 2, "precision": {"old": "bfloat16"}}]}},
        ),
        (
            {"precision": "auto", "record": {"precision": "float32"}},
            {"precision": "auto", "record": {"precision": "bfloat16"}},
        ),
    ],
)
def test_experiments_separate_seeds_with_different_effective_settings(first, second, tmp_path):
    for seed, settings in enumerate([first, second, first], 1):
        write_run(tmp_path / str(seed), 0.5, seed=seed, **settings)
    assert get_seeds_and_notes(tmp_path)[0] == [[1, 3], [2]]


def test_labels_include_only_differing_settings(tmp_path):
    write_seeds(tmp_path / "a", [0.5])
    assert get_labels(tmp_path) == ["grpo"]
    write_seeds(tmp_path / "b", [0.5], source="edited")
    assert get_labels(tmp_path) == ["grpo (version 1)", "grpo (version 2)"]
    write_seeds(tmp_path / "c", [0.5], script="ppo.py", kl_coef=0.001, clip=0.3, gamma=1)
    assert get_labels(tmp_path)[2] == "ppo kl_coef=0.001 clip=0.3"
    (tmp_path / "sweep.json").write_text(json.dumps({"a": "grpo.py", "c": "ppo.py --clip 0.3 --steps 4"}))
    assert get_labels(tmp_path)[:2] == ["grpo", "ppo clip=0.3"]


def test_plot_rejects_invalid_directory_or_metric(tmp_path):
    for directory, message in ((tmp_path / "nope", "not a directory"), (tmp_path, "no run has logged a score")):
        with pytest.raises(InputError, match=message):
            plot.plot_runs((directory,))
    write_seeds(tmp_path, [0.5])
    with pytest.raises(InputError, match="no run has logged rewrad"):
        plot.plot_runs((tmp_path,), metrics=("rewrad",))


@pytest.mark.parametrize("text", ['{"a": "grpo', "[]", '{"a": 1}', '{"a": null}', "", "\0\0"])
def test_plot_rejects_corrupt_sweep_file(text, tmp_path):
    write_seeds(tmp_path / "a", [0.5])
    (tmp_path / "sweep.json").write_text(text)
    with pytest.raises(InputError, match=r"sweep.json is corrupt. Delete it"):
        plot.plot_runs((tmp_path,))


def test_summary_pairs_any_metric_by_seed(tmp_path):
    write_seeds(tmp_path / "a", [0.1, 0.5, 0.9])
    write_seeds(tmp_path / "b", [0.15, 0.56, 0.94], clip=0.3)
    for seed, final_score in ((7, 0.2), (8, 0.4)):
        write_run(tmp_path / "c" / str(seed), final_score, seed=seed, clip=0.4)
    plot.plot_runs((tmp_path,), x=())
    _, paired, unpaired = (tmp_path / "summary.md").read_text().splitlines()[2:5]
    assert "+0.050 ± 0.036 | higher" in paired and "unpaired | cannot tell" in unpaired
    plot.plot_runs((tmp_path,), x=(), score="generated_tokens")
    assert "| clip=0.3 | 4 | 3 | 100.000 ± 0.000 |" in (tmp_path / "summary.md").read_text()
    assert format_mean_with_interval([0.5]) == "0.500"


@pytest.mark.parametrize(
    "options, heading, expected",
    [
        (dict(at=2), "eval/reward after 2 steps", [0.2, 0.3]),
        (dict(by="tokens"), "eval/reward after 400 generated tokens", [0.4, 0.2]),
        (dict(by="tokens", at=900), "eval/reward after 900 generated tokens", [None, 0.45]),
        (dict(area=True), "mean eval/reward from 0 to 4 steps", [0.2, 0.3]),
        (dict(area=True, by="tokens", at=300), "mean eval/reward from 0 to 300 generated tokens", [0.15, 0.075]),
        (dict(area=True, by="tokens", score="reward"), "mean reward from 300 to 400 generated tokens", [0.35, 7 / 60]),
    ],
)
def test_summary_compares_runs_at_equal_budget(options, heading, expected, tmp_path):
    """The second experiment has a higher final score, but generates three times as many tokens."""
    write_seeds(tmp_path / "a", [0.3, 0.5])
    write_seeds(tmp_path / "b", [0.5, 0.7], clip=0.3, tokens=300)
    plot.plot_runs((tmp_path,), x=(), labels=("Cheap", "Expensive"), **options)
    rows = read_csv(tmp_path / "summary.csv")
    assert [row["experiment"] for row in rows] == ["Cheap", "Expensive"]
    assert [float(row[heading]) if row[heading] else None for row in rows] == pytest.approx(expected)
    assert f"| Experiment | Seeds | {heading} |" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(at=1), "Try --at 0"),
        (dict(at=5), "from 0 to 4 steps"),
        (dict(at=math.nan), "from 0 to 4 steps"),
        (dict(at=0, area=True), "needs two values"),
        (dict(labels=("a", "b")), "each of these 1 experiments: grpo"),
    ],
)
def test_plot_rejects_invalid_budget_or_labels(options, message, tmp_path):
    write_seeds(tmp_path, [0.5])
    with pytest.raises(InputError, match=message):
        plot.plot_runs((tmp_path,), **options)


def test_curves_end_at_corrupt_line(tmp_path):
    write_run(tmp_path / "a", 0.5)
    lines = (tmp_path / "a" / "metrics.jsonl").read_text().splitlines()
    (tmp_path / "a" / "metrics.jsonl").write_text("\n".join([*lines[:3], "{", *lines[4:]]))
    plot.plot_runs((tmp_path,), x=())
    assert [row["tokens"] for row in read_csv(tmp_path / "curves.csv")] == ["0", "100", "200"]
    assert "line 4 is corrupt" in (tmp_path / "summary.md").read_text()


def test_plot_escapes_user_text_and_redacts_secrets(tmp_path, capsys):
    metric = "=in_$_or_$"
    for name, prompt in (("a", "<b>hi</b> [x](y) | \x1b[2J $_$"), ("b", "")):
        write_run(tmp_path / name, 0.5, system_prompt=prompt, vllm_kwargs=f'{{"hf_token": "madeup{name}"}}')
        log = tmp_path / name / "metrics.jsonl"
        log.write_text(log.read_text().replace("eval/reward", metric))
    plot.plot_runs((tmp_path,), x=("steps",), score=metric, metrics=(metric,))
    markdown, stdout = (tmp_path / "summary.md").read_text(), capsys.readouterr().out
    assert r"system_prompt=&lt;b&gt;hi&lt;/b&gt; \[x\](y) \| \\x1b\[2J \$\_\$" in markdown
    assert r"<b>hi</b> [x](y) | \x1b[2J $_$" in stdout and "madeup" not in markdown + stdout
    plot.plot_runs((tmp_path,), x=(), score=metric, labels=("@SUM(1)", " -1+1"))
    for file in ("summary.csv", "curves.csv"):
        rows = read_csv(tmp_path / file)
        assert {row["experiment"] for row in rows} == {"'@SUM(1)", "'-1+1"} and f"'{metric}" in rows[0]


def test_labels_use_path_for_scripts_with_same_name(tmp_path):
    write_seeds(tmp_path / "a", [0.5])
    write_seeds(tmp_path / "b", [0.5], source="edited")
    (tmp_path / "sweep.json").write_text(json.dumps({"a": "-m plainrl lab grpo", "b": "-m plainrl lab idea/grpo.py"}))
    assert get_labels(tmp_path) == ["grpo (grpo)", "grpo (idea/grpo.py)"]


DIGESTS = {"grpo.py": "a", "utils/errors.py": "b", "reward.py (--reward)": "c", "model.safetensors (--model)": "d"}


def get_seeds_and_notes(directory):
    experiments, notes = find_experiments([directory])
    return [sorted(experiment.runs) for experiment in experiments], "\n".join(notes)


@pytest.mark.parametrize("name", DIGESTS)
def test_experiments_separate_seeds_with_different_digests(name, tmp_path):
    for seed, digests in enumerate([DIGESTS, DIGESTS | {name: "edited"}, DIGESTS, DIGESTS | {name: ""}], 1):
        write_run(tmp_path / str(seed), 0.5, seed=seed, record={"digests": digests, "changes": []})
    seeds, notes = get_seeds_and_notes(tmp_path)
    assert seeds == [[1, 3, 4], [2]]  # an unknown digest does not count as a change
    assert notes == f"WARNING: grpo (version 2) and grpo (version 1) ran on different {name}."


def test_version_ignores_modules_missing_from_copy(tmp_path):
    for seed, digests in enumerate([DIGESTS | {"utils/environments/host.py": "e"}, DIGESTS], 1):
        write_run(tmp_path / str(seed), 0.5, seed=seed, record={"digests": digests})
    assert get_seeds_and_notes(tmp_path) == ([[1, 2]], "")


def test_experiments_separate_run_edited_at_resume(tmp_path):
    edited = DIGESTS | {"reward.py (--reward)": "edited"}
    changes = [{"after_step": 2, "files": ["reward.py (--reward)"], "digests": edited}]
    for seed, record in enumerate(
        [{"digests": DIGESTS}, {"digests": edited}, {"digests": DIGESTS, "changes": changes}]
    ):
        write_run(tmp_path / str(seed), 0.5, seed=seed, record=record)
    seeds, notes = get_seeds_and_notes(tmp_path)
    assert seeds == [[0], [1], [2]] and "(version 3) mixes versions: reward.py (--reward) changed after step 2" in notes


def test_notes_warn_only_about_unintended_file_differences(tmp_path):
    write_run(tmp_path / "a", 0.5, model="a", record={"digests": DIGESTS})
    write_run(tmp_path / "b", 0.5, model="b", record={"digests": DIGESTS | {"model.safetensors (--model)": "other"}})
    assert get_seeds_and_notes(tmp_path)[1] == ""
    write_run(tmp_path / "c", 0.5, model="c", record={"digests": DIGESTS | {"utils/errors.py": "edited"}})
    assert get_seeds_and_notes(tmp_path)[1] == "WARNING: model=c and model=a ran on different utils/errors.py."


def test_v1_run_version_uses_executed_script(tmp_path):
    for seed, source in enumerate(["old", "old", "new", "old", "old"], 1):
        write_run(tmp_path / str(seed), 0.5, seed=seed, source=source)
    (tmp_path / "2" / "grpo_from_step_0.py").write_text("new")  # it crashed before its first save, and ran again
    (tmp_path / "2" / "grpo_from_step_2.py").write_text("new")
    (tmp_path / "4" / "grpo_from_step_2.py").write_text("new")
    assert get_seeds_and_notes(tmp_path)[0] == [[1, 5], [2, 3], [4]]


def sample_noisy_curve(function, steps, noise=0.005):
    rng = random.Random(0)
    return {step: [function(step) + rng.gauss(0, noise)] for step in range(steps + 1)}


def compute_sigmoid(step):
    return 0.1 + 0.5 / (1 + (10 / step) ** 2) if step else 0.1


TOKENS = {step: [100.0 * step] for step in range(100)}


def test_fits_recover_known_parameters():
    fields = fits.fit_compute_curve(TOKENS, sample_noisy_curve(compute_sigmoid, 40)).replace(",", "").split()
    assert [float(fields[i]) for i in (3, 6, -1)] == pytest.approx([0.6, 2, 1000], rel=0.05)
    entropies = sample_noisy_curve(lambda step: 1 - step / 20, 15, noise=0)
    fields = fits.fit_entropy_law(
        entropies, sample_noisy_curve(lambda step: 0.9 - 0.3 * math.exp(1 - step / 20), 15)
    ).split()
    assert [float(fields[i].rstrip(",")) for i in (2, 5, 11)] == pytest.approx([0.3, 0.9, 0.6], rel=0.05)


@pytest.mark.parametrize(
    "scores, reason",
    [
        (sample_noisy_curve(compute_sigmoid, 4), "4 evaluations"),
        (sample_noisy_curve(compute_sigmoid, 8), "plateaued|uncertain"),
        (sample_noisy_curve(lambda step: 0.1 + step / 100, 30), "plateaued|uncertain"),
        (sample_noisy_curve(lambda step: 0.5 - step / 100, 30), "must increase"),
        (
            sample_noisy_curve(lambda step: 0.6 if step else 0.1, 30, noise=0.03),
            "uncertain|before the first|explains only",
        ),
    ],
)
def test_compute_fit_rejects_unsuitable_data(scores, reason):
    with pytest.raises(fits.FitError, match=reason):
        fits.fit_compute_curve(TOKENS, scores)


@pytest.mark.parametrize(
    "entropy, score, reason",
    [
        (lambda step: 0.5, compute_sigmoid, "almost constant"),
        (lambda step: step / 20, compute_sigmoid, "does not increase significantly"),
        (lambda step: 3 - step / 100, lambda step: step / 20, "would predict"),
    ],
)
def test_entropy_fit_rejects_unsuitable_data(entropy, score, reason):
    with pytest.raises(fits.FitError, match=reason):
        fits.fit_entropy_law(sample_noisy_curve(entropy, 15), sample_noisy_curve(score, 15))
