"""Keep the prompts that were hard in an earlier stage, as acereason.toml and drive.toml do."""

import math

from plainrl.data.rows import Row
from plainrl.stages import load_pass_rates

MAX_PASS_RATE = 6 / 16  # AceReason's


def drop_easy_prompts(run_directory: str) -> list[Row]:
    return [result.row for result in load_pass_rates(run_directory) if result.pass_rate <= MAX_PASS_RATE]


def select_hardest_quarter(run_directory: str) -> list[Row]:
    results = sorted(load_pass_rates(run_directory), key=lambda result: result.pass_rate)
    return [result.row for result in results[: math.ceil(len(results) / 4)]]
