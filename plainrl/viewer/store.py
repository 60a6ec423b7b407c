"""Encode samples for the page. It decodes only the index when it opens, and each chunk on first use."""

import base64
import json
from typing import Any

from zlib_ng import gzip_ng, zlib_ng

from plainrl.errors import InputError
from plainrl.runs.logs import Record
from plainrl.viewer.blocks import build_completion_blocks, build_prompt_blocks, format_value, get_searchable_text
from plainrl.viewer.selection import SampleLog, Selection
from plainrl.viewer.sources import Analysis

CHUNK_SIZE = 64  # samples


def encode_payload(value: Any) -> str:
    """JSON, gzip and base64. No character of the result has a meaning in HTML."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip_ng.compress(text.encode(), compresslevel=4, mtime=0)).decode()


class SampleStore:
    def __init__(self, selection: Selection, analysis: Analysis | None) -> None:
        self.selection = selection
        self.analysis = analysis
        self.index: list[Record] = []  # what the filters read of each sample
        self.texts: list[str] = []  # what the text filter searches
        self.prompts: list[Record] = []
        self.prompt_ids: dict[str, int] = {}
        self.has_shifts = False
        self.chunks: list[str] = []
        self.pending_details: list[Record] = []

    def add_log(self, log: SampleLog, run_index: int, split: str) -> None:
        for step, group, line in log.iterate_lines():
            if self.selection.has_group(step, group):
                try:
                    self.add_sample(json.loads(line, parse_constant=lambda _: None), run_index, split)
                except ValueError, KeyError, TypeError, AttributeError:
                    raise InputError(f"{log.path} is corrupt at step {step}. Exclude that step with --steps.") from None

    def add_prompt(self, row: Record, split: str) -> int:
        """Return the prompt's id, which is the same at every step and in every run."""
        prompt: Record = {"blocks": build_prompt_blocks(row["prompt"]), "answer": format_value(row.get("answer"))}
        prompt["source"] = format_value(row.get("source"))
        if self.analysis:
            problem = self.analysis.problems[row["group"]]
            prompt["outcome"] = problem["outcome"]
            prompt["counts"] = {name: problem[name] for name in ("base", "trained")}
        # Episodes with different seeds may begin with the same observation. An evaluation's group is its seed.
        key = json.dumps([prompt, row["group"] if row.get("turns") and split == "evaluation" else None])
        if key not in self.prompt_ids:
            self.prompt_ids[key] = len(self.prompts)
            self.prompts.append(prompt)
        return self.prompt_ids[key]

    def add_sample(self, row: Record, run_index: int, split: str) -> None:
        """Rows of format 1 may lack `answer`, `source`, `parts`, `truncated` and the token ids."""
        blocks = build_completion_blocks(row)
        text = get_searchable_text(blocks)
        entry = {"run": run_index, "split": split, "prompt": self.add_prompt(row, split)}
        entry |= {name: row[name] for name in ("step", "group", "reward")}
        entry |= {name: True for name in ("greedy", "truncated") if row.get(name)}
        # The checksum finds the first difference between runs. The ids are the same with or without per-token values.
        entry["checksum"] = zlib_ng.crc32(json.dumps(row.get("completion_ids", text)).encode())
        self.index.append(entry)
        self.texts.append(text)
        self.has_shifts |= "logprob_shifts" in row
        token_count = sum(row["sampled"]) if "sampled" in row else len(row.get("completion_ids", ()))
        details = {"blocks": blocks, "advantage": row.get("advantage"), "token_count": token_count}
        self.pending_details.append(details | {"parts": row.get("parts", {}) | row.get("extras", {})})
        if len(self.pending_details) == CHUNK_SIZE:
            self.flush_chunk()

    def flush_chunk(self) -> None:
        self.chunks.append(encode_payload(self.pending_details))
        self.pending_details = []

    def encode_payloads(self, overview: Record) -> dict[str, str]:
        """The data by name, in the order of likely use. `overview` joins the index. Call it after the last log."""
        self.flush_chunk()
        index = overview | {"samples": self.index, "prompts": self.prompts, "chunk_size": CHUNK_SIZE}
        index["has_shifts"] = self.has_shifts
        chunks = {f"chunk-{number}": chunk for number, chunk in reversed(list(enumerate(self.chunks)))}
        return {"index": encode_payload(index)} | chunks | {"texts": encode_payload(self.texts)}
