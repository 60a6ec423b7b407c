"""Time `plainrl view`, and its page in Chromium, on a synthetic run: python -m benchmarks.measure.view_page"""

import json
import random
import shutil
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import tyro

GROUP_SIZE = 8
GROUPS_PER_STEP = 5
VOCABULARY_SIZE = 20_000
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def launch_chromium() -> Iterator[Any]:
    """Start the headless `chromium` on PATH."""
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS) as browser,
    ):
        yield browser


def wait_until_rendered(page: Any) -> None:
    page.wait_for_selector("#groups[aria-busy=false]", state="attached")


def write_run(directory: Path, sample_count: int, token_count: int) -> None:
    """Tokens follow Zipf's law and log-probs are independent, so the samples compress worse than real ones."""
    rng = random.Random(0)
    words = [" " + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 7))) for _ in range(VOCABULARY_SIZE)]
    weights = list(accumulate(1 / rank for rank in range(1, VOCABULARY_SIZE + 1)))
    step_size = GROUP_SIZE * GROUPS_PER_STEP
    steps = -(-sample_count // step_size)
    config = {"format_version": 2, "script": "grpo.py", "args": {"steps": steps, "save_every": 0}}
    (directory / "config.json").write_text(json.dumps(config))
    names = ("reward", "eval/reward", "entropy", "completion_length", "kl")
    metrics = [{"step": step} | {name: rng.random() for name in names} for step in range(1, steps + 1)]
    (directory / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in metrics))
    with (directory / "samples.jsonl").open("w") as log:
        for index in range(sample_count):
            ids = rng.choices(range(VOCABULARY_SIZE), cum_weights=weights, k=token_count)
            tokens = [words[token_id] for token_id in ids]
            row: dict[str, Any] = {"step": index // step_size + 1, "group": index % step_size // GROUP_SIZE}
            row |= {"prompt": f"Problem {index // GROUP_SIZE}." + "".join(words[:60]), "completion": "".join(tokens)}
            row |= {"reward": rng.randrange(2), "advantage": rng.gauss(), "completion_ids": ids, "tokens": tokens}
            print(json.dumps(row | {"logprobs": [round(-rng.expovariate(), 3) for _ in ids]}), file=log)


def measure_page(browser: Any, path: Path) -> dict[str, float]:
    """Seconds until the result is painted, in a new browser context, which has no cache."""
    seconds = {}
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        actions = {
            "open": lambda: page.goto(path.as_uri(), wait_until="commit"),
            "finish loading": page.wait_for_load_state,
            "change step": lambda: page.keyboard.press("["),
            "search all steps": lambda: page.evaluate("updateState({text: 'qz', allSteps: true})"),
        }
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            wait_until_rendered(page)
            page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
            seconds[name] = time.perf_counter() - start
            assert page.locator(".token").first.is_visible()
    return seconds


def main(samples: int = 10_000, tokens: int = 512, repeats: int = 5) -> None:
    """Print the median times for a run of `samples` completions with `tokens` tokens each."""
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        write_run(Path(directory), samples, tokens)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "plainrl", "view", directory], check=True)
        print(f"write: {time.perf_counter() - start:.2f} s")
        times = defaultdict(list)
        for _ in range(repeats):
            for name, seconds in measure_page(browser, Path(directory, "view.html")).items():
                times[name].append(seconds)
        for name, values in times.items():
            print(f"{name}: {statistics.median(values):.2f} s ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    tyro.cli(main)
