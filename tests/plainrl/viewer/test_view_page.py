"""The page of `plainrl view`, in a real Chromium."""

import json
import re
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

import grpo
import toy
from benchmarks.measure.view_page import launch_chromium, wait_until_rendered
from plainrl.cli import view
from plainrl.notebook import view_runs
from plainrl.runs.logs import append_rows
from plainrl.viewer.document import build_document
from tools.pin_release import FIXTURES
from view_runs import build_row, write_run

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
expect.set_options(timeout=30_000)
MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><b>&amp;${title}"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser, tmp_path):
    """Return a function that opens the page of runs. The test fails on a script error or on any other request."""
    errors = []

    def open_runs(*directories, path=None, **options):
        if path is None:
            path = tmp_path / "view.html"
            view.main([*map(str, directories), "--out", str(path)])
        page = stack.enter_context(browser.new_context(offline=True, **options)).new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(path.as_uri()) or errors.append(request.url))
        page.goto(path.as_uri())
        wait_until_rendered(page.frames[-1])
        return page

    with ExitStack() as stack:
        yield open_runs
    assert not errors


@pytest.fixture
def run_directory(tmp_path):
    """Three steps of two groups. Group 1 has another dataset, and says "guess" from step 2."""
    rows = []
    for step in (1, 2, 3):
        rows += [
            build_row(step, 0, ["wrong", f" {step}"], 0.0, advantage=-1.0, truncated=True),
            build_row(step, 0, ["right", f" {step}"], 1.0, advantage=1.0, token_advantages=[2.0, -2.0]),
            build_row(step, 1, ["a gu", "ess", "!"] if step > 1 else ["none"], 0.5, advantage=0.0, source="riddles"),
            build_row(step, 1, ["unscored"], None, advantage=0.0, source="riddles"),
        ]
    evaluations = [build_row(step, g, [f"eval {step}.{g}"], step / 4, greedy=True) for step in (1, 3) for g in (0, 1)]
    return write_run(tmp_path / "run", rows, evaluations)


def assert_completions(page, expected):
    expect(page.locator(".completion .text")).to_have_text(expected)
    wait_until_rendered(page)


def select_chart_point(page, chart_index, point_index):
    box = page.locator(".plot").nth(chart_index).locator(".point").nth(point_index).bounding_box()
    page.mouse.move(box["x"] + 2, box["y"] + 2)
    page.wait_for_selector(".hovertext")
    page.mouse.click(box["x"] + 2, box["y"] + 2)


def get_token_colours(page):
    script = "(tokens) => tokens.map((token) => getComputedStyle(token).backgroundColor)"
    colours = page.locator(".completion").first.locator(".token").evaluate_all(script)
    return [list(map(float, re.findall(r"[\d.]+", colour))) for colour in colours]


def test_click_on_curve_opens_step_and_prompt_can_be_followed(open_page, run_directory):
    page = open_page(run_directory)
    assert_completions(page, ["right 3", "wrong 3", "a guess!", "unscored"])
    select_chart_point(page, 1, 0)
    assert_completions(page, ["right 1", "wrong 1", "none", "unscored"])
    select_chart_point(page, 0, 2)
    assert_completions(page, ["eval 3.0", "eval 3.1"])
    page.get_by_text("Follow prompt").last.click()
    assert_completions(page, ["eval 1.1", "eval 3.1"])
    assert page.evaluate("document.querySelector('#selection-chart .plot').data[0].y") == [0.25, 0.75]
    page.reload()
    assert_completions(page, ["eval 1.1", "eval 3.1"])


def test_filters_select_completions_and_plot_their_fraction(open_page, run_directory):
    page = open_page(run_directory)
    cases = [
        (lambda: page.select_option("#truncation", "truncated"), ["wrong 3"]),
        (lambda: page.select_option("#dataset", "riddles"), ["a guess!", "unscored"]),
        (lambda: page.fill("#minReward", "0.5"), ["right 3", "a guess!"]),
        (lambda: page.fill("#maxReward", "0"), ["wrong 3"]),
    ]
    for apply_filter, expected in cases:
        apply_filter()
        assert_completions(page, expected)
        page.click("#clear-filters")
        expect(page.locator("#status")).to_have_text("4 completions")
    page.check("#allSteps")
    page.fill("#text", "ESS")
    assert_completions(page, ["a guess!"] * 2)
    expect(page.locator(".match")).to_have_text(["ess"] * 2)
    expect(page.locator("#status")).to_have_text("2 of 12 completions")
    assert page.evaluate("document.querySelector('#selection-chart .plot').data[0].y") == [0, 0.25, 0.25]
    page.select_option("#textMode", "pattern")
    page.fill("#text", "^wrong [12]")
    assert_completions(page, ["wrong 1", "wrong 2"])
    page.fill("#text", "(")
    expect(page.locator("#status")).to_contain_text("Invalid regular expression")


def test_keyboard_reaches_steps_tokens_and_colourings(open_page, run_directory):
    page = open_page(run_directory)
    page.keyboard.press("ArrowLeft")
    assert_completions(page, ["right 2", "wrong 2", "a guess!", "unscored"])
    for key in ("j", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#tooltip > *")).to_have_text(
        ['" 2"', "token 2", "log-prob \u22121 (36.8%)", "advantage \u22122"]
    )
    certain, uncertain = get_token_colours(page)
    assert certain[3] == 0 < uncertain[3]
    page.keyboard.press("c")
    wait_until_rendered(page)
    positive, negative = get_token_colours(page)
    assert positive[2] > positive[0] and negative[0] > negative[2]
    page.keyboard.press("f")
    assert_completions(page, [f"{word} {step}" for step in (1, 2, 3) for word in ("right", "wrong")])
    page.keyboard.type("/right 1")
    assert_completions(page, ["right 1"])


def test_fork_opens_beside_parent_at_first_differing_token(open_page, tmp_path):
    def build_rows(word):
        tokens = ["x "] * 600 + [word] + ["y "] * 600
        return [build_row(s, g, tokens if (s, g) >= (3, 1) else ["same"]) for s in (1, 2, 3, 4) for g in (0, 1)]

    write_run(tmp_path / "parent", build_rows("cat "), steps=4)
    write_run(tmp_path / "fork", build_rows("dog "), steps=4, fork={"parent": "../parent", "step": 1})
    page = open_page(tmp_path / "fork")
    expect(page.locator("#tooltip")).to_contain_text("token 601")
    expect(page.locator("#step")).to_have_value("3")
    expect(page.locator(".difference")).to_have_text(["cat", "dog"])
    left, right = page.locator(".difference").all()
    expect(left).to_be_in_viewport()
    assert left.bounding_box()["x"] < page.viewport_size["width"] / 2 < right.bounding_box()["x"]
    completion = page.locator(".completion:focus")
    assert completion.locator(".token").count() < 600
    for _ in range(2):
        completion.locator(".elision").first.click()
    assert completion.locator(".token").count() == 1201
    expect(page.locator("#status")).to_have_text("2 of 4 completions")
    page.uncheck("#onlyDiffering")
    expect(page.locator(".completion", has_text="identical").locator(".text")).to_have_text(["same"])


def test_analysis_colours_tokens_by_shift_and_filters_by_outcome(open_page, tmp_path):
    directory = tmp_path / "analysis"
    for name in ("base", "trained"):
        write_run(directory / name, [], [build_row(0, group, [name, f" {group}"]) for group in (0, 0, 1, 1)])
    shifts = {"logprob_shifts": [3.0, -3.0], "base_logprobs": [-3.0, 2.0]}
    append_rows(directory / "samples.jsonl", [build_row(0, group, ["new", f" {group}"], **shifts) for group in (0, 1)])
    problems = [{"problem": 0, "outcome": "gained"}, {"problem": 1, "outcome": "lost"}]
    counts = {"base": {"correct_count": 1, "sample_count": 2}, "trained": {"correct_count": 0, "sample_count": 2}}
    append_rows(directory / "problems.jsonl", [row | counts for row in problems])
    curves = {"k": [1, 2], "base": [0.1, 0.5], "trained": [0.4, 0.5], "difference": [0.3, 0], "low": [0.2, None]}
    summary = {"kind": "analysis", "pass_at_k": curves | {"high": [0.4, None]}, "coverage": None}
    (directory / "summary.json").write_text(json.dumps(summary))
    page = open_page(directory)
    assert_completions(page, ["base 0", "new 0", "base 1", "new 1"])
    assert page.evaluate("document.querySelector('.plot').data.map(({y}) => y)") == [[0.1, 0.5], [0.4, 0.5]]
    page.select_option("#outcome", "lost")
    assert_completions(page, ["base 1", "new 1"])
    expect(page.locator(".group-header")).to_contain_text("base 1 of 2 correct")
    page.select_option("#left", "trained")
    assert_completions(page, ["new 1"])
    raised, lowered = get_token_colours(page)
    assert raised[2] > raised[0] and lowered[0] > lowered[2]


def test_episode_shows_turns_tool_calls_and_results(open_page, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    result = {"role": "tool", "name": "add", "content": "b is missing", "is_error": True}
    turns = [
        {"observation": "Question 0", "action": "add(1)", "span": [0, 2], "reward": 0, "tool_calls": [call]},
        {"observation": "", "action": "again", "span": [3, 4], "reward": 0, "messages": [result]},
        {"observation": "Go on.", "action": "done", "span": [5, 6], "reward": 1, "advantage": 0.5},
    ]
    fields = {"turns": turns, "final_messages": [{"role": "tool", "content": "3"}], "error": "timed out"}
    row = build_row(1, 0, ["add", "(1)", "<result>", "again", "<user>", "done"], sampled=[1, 1, 0, 1, 0, 1], **fields)
    page = open_page(write_run(tmp_path / "run", [row]))
    assert_completions(page, ["add(1)", "b is missing", "again", "Go on.", "done", "3", "timed out"])
    expect(page.locator(".tool-call")).to_have_text(['calladd{"a": 1}'])
    expect(page.locator(".completion .message .meta")).to_have_text(
        ["tool adderror", "environment", "tool", "episodeerror"]
    )
    page.get_by_text("done").hover()
    expect(page.locator("#tooltip")).to_contain_text("log-prob \u22125 (0.674%)advantage +0.5")


def test_logged_text_stays_text_and_fits_phone_in_both_themes(open_page, tmp_path):
    fields = {"prompt": [{"role": MARKUP, "content": MARKUP}], "answer": MARKUP, "source": MARKUP, "parts": {MARKUP: 1}}
    rows = [build_row(1, 0, [MARKUP, "\u202e\x1b", "", "é", "w" * 300], **fields), build_row(1, 1, ["\ud800"])]
    rows.insert(0, build_row(0, 0, ["earlier"]))
    flags = {"steps": 1, "save_every": 0, "model": MARKUP}
    run = write_run(tmp_path / "<i>run & $title", rows, args=flags)
    append_rows(run / "metrics.jsonl", [{"step": 4, f"reward/{MARKUP}": 1}])
    page = open_page(
        run, write_run(tmp_path / "other", rows), viewport={"width": 360, "height": 700}, color_scheme="dark"
    )
    expected = [MARKUP, "\\u202e\\u001b", "é", "w" * 300]
    expect(page.locator(".completion").first.locator(".token")).to_have_text(expected)
    assert page.title().startswith("<i>run & $title") and not page.locator("img, .run-label i").count()
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    def get_brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert get_brightness() < 50
    page.click("#toggle-theme")
    assert get_brightness() > 200


def test_notebook_frame_pages_through_trained_run(open_page, task, tmp_path):
    run = toy.train(grpo, task, tmp_path / "run", steps=1, prompts_per_step=20)
    path = tmp_path / "notebook.html"
    path.write_text('<meta charset="utf-8">' + view_runs(run)._repr_html_(), encoding="utf-8")
    frame = open_page(path=path).frames[-1]
    frame.select_option("#order", "logged")
    wait_until_rendered(frame)
    frame.get_by_text("Show more (16 rows left)").click()
    assert_completions(frame, ["".join(row["tokens"]) for row in toy.read_log(run, "samples")])


def test_page_waits_for_partially_parsed_samples(browser, run_directory):
    document = build_document([run_directory])
    split_index = document.index('id="payload-chunk-0">') + 100
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.evaluate("(text) => { document.open(); document.write(text); }", document[:split_index])
        page.wait_for_selector(".point", state="attached")
        page.evaluate("new Promise((resolve) => setTimeout(resolve, 50))")  # longer than the page's polling interval
        page.evaluate("(text) => { document.write(text); document.close(); }", document[split_index:])
        assert_completions(page, ["right 3", "wrong 3", "a guess!", "unscored"])


def test_released_runs_show_text_without_token_values(open_page, tmp_path):
    shutil.unpack_archive(FIXTURES / "2ab2081.tar.xz", tmp_path, filter="data")
    page = open_page(tmp_path / "grpo")
    page.select_option("#order", "logged")
    rows = toy.read_log(tmp_path / "grpo", "samples")
    assert_completions(page, [row["completion"] for row in rows if row["step"] == rows[-1]["step"]])
