"""Golden Goose (arXiv 2601.22975): the model at CHAT_URL turns each `text` of a file into a question with 9 choices.

This is based on the abstract and on secondary sources. The prompts are ours, and there is no filter by difficulty.

    plainrl grpo --dataset examples/generated/golden_goose.py:generate_rows:texts.jsonl
"""

import random
from collections.abc import Iterator

from plainrl.chat_client import ChatClient
from plainrl.data.files import read_rows_with_locations
from plainrl.data.rows import Row

REQUEST = (
    "Copy the key reasoning step of this text. Then write 8 plausible but wrong versions. One a line, no labels.\n\n"
)


def generate_rows(path: str) -> Iterator[Row]:
    texts = [row["text"] for _, row in read_rows_with_locations(path, {"text"})]
    replies = ChatClient().request_replies([[{"role": "user", "content": REQUEST + text}] for text in texts])
    for text, reply in zip(texts, replies):
        lines = list(dict.fromkeys(filter(None, map(str.strip, reply.text.splitlines()))))
        if reply.is_complete and len(lines) == 9 and text.count(lines[0]) == 1:
            choices = random.sample(lines, 9)
            question = f"{text.replace(lines[0], '[MASK]')}\n\nWhich choice belongs at [MASK]? End with its letter."
            yield {"question": question, "choices": choices, "answer": "ABCDEFGHI"[choices.index(lines[0])]}
