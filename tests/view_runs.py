"""Write small run directories with known samples, and decode the data of a page."""

import base64
import gzip
import json
import re

from plainrl.runs.logs import append_rows


def build_row(step, group, tokens, reward=0.0, **fields):
    row = {"step": step, "group": group, "prompt": f"Question {group}", "completion": "".join(tokens)}
    row |= {"answer": "42", "source": "sums", "truncated": False, "reward": reward}
    row |= {"completion_ids": [sum(map(ord, token)) for token in tokens], "tokens": tokens}
    return row | {"logprobs": [-float(index) for index in range(len(tokens))]} | fields


def write_run(directory, samples, eval_samples=(), steps=3, **config):
    directory.mkdir(parents=True)
    stored = {"format_version": 2, "script": "grpo.py", "args": {"steps": steps, "save_every": 0}} | config
    (directory / "config.json").write_text(json.dumps(stored))
    metrics = [{"step": step, "reward": step / 10, "eval/reward": 0.5} for step in range(1, steps + 1)]
    for name, rows in {"metrics": metrics, "samples": samples, "eval_samples": eval_samples}.items():
        append_rows(directory / f"{name}.jsonl", rows)
    return directory


def decode_payload(document, name):
    text = re.search(f'id="payload-{name}">([^<]*)', document)[1]
    return json.loads(gzip.decompress(base64.b64decode(text)))
