"""RLPT (arXiv 2509.19249): predict the next sentence, or a masked one, in each `text` of a file.

This is based on the abstract and on secondary sources. The prompts and the rubric are ours; SFT is omitted.

    plainrl grpo --dataset examples/generated/rlpt.py:generate_rows:texts.jsonl --reward judge
"""

import re
from collections.abc import Iterator

from plainrl.data.files import read_rows_with_locations
from plainrl.data.rows import Row

INSTRUCTION = "Reason step by step, and then write the sentence that belongs at [MASK].\n\n"
RUBRIC = "Give 10 if the response's final prediction means the same as a prefix of this text, and 0 if it does not: "


def generate_rows(path: str) -> Iterator[Row]:
    for document_id, (_, document) in enumerate(read_rows_with_locations(path, {"text"})):
        sentences = re.split(r"(?<=[.!?])\s+", document["text"].strip())
        for index in range(1, len(sentences)):
            following = sentences[index + 1 : index + 2]
            # Without the following sentence in the prompt, a prediction may continue into it.
            tasks: list[tuple[list[str], list[str]]] = [([], [sentences[index], *following])]
            tasks += [(following, [sentences[index]])] * len(following)
            for suffix, target in tasks:
                prompt = INSTRUCTION + " ".join([*sentences[:index], "[MASK]", *suffix])
                yield {"prompt": prompt, "rubric": RUBRIC + " ".join(target), "document_id": document_id}
