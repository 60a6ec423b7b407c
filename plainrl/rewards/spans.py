"""Rewards for parts of a completion: validate a reward's `spans`, and map their characters to the sampled tokens."""

import reprlib
from bisect import bisect_left
from numbers import Integral
from typing import Any

from plainrl.data.rows import is_finite
from plainrl.errors import InputError

type Span = tuple[int, int, float]  # start, exclusive end and value. The offsets count the completion's characters


def parse_spans(returned: Any, text: str, reward_name: str) -> list[Span]:
    """Validate the `spans` that a reward returned for the completion `text`, and convert them to built-in types."""
    if not isinstance(returned, list | tuple):
        expected = "a list of (start, end, value)"
        raise InputError(f"the reward {reward_name} returned the spans {reprlib.repr(returned)}; expected {expected}")
    spans = []
    for span in returned:
        match span:
            case [Integral(), Integral(), value] if is_finite(value) and 0 <= span[0] < span[1] <= len(text):
                spans.append((int(span[0]), int(span[1]), float(value)))
            case _:
                raise InputError(
                    f"the reward {reward_name} returned the span {reprlib.repr(span)}; expected (start, end, value), "
                    f"with integers 0 <= start < end <= {len(text)} (the completion's length) and a finite value"
                )
    return spans


def sum_spans_by_token(spans: list[Span], ids: list[int], text: str, tokenizer: Any) -> list[float]:
    """For each of `ids`, the sum of the values of the spans that overlap it. `text` is what the rewards received.

    The offsets come from decoding prefixes of `ids`, since encoding `text` may give other tokens. A character that
    consists of several tokens belongs to the last of them.
    """
    from plainrl.data.chat_format import decode_completion

    lengths = {0: 0}  # by token count

    def count_characters(token_count: int) -> int:
        """The length of the text of ids[:token_count], without any trailing tokens that end inside a character."""
        valid_count = token_count
        while valid_count not in lengths:
            prefix = decode_completion(tokenizer, ids[:valid_count])
            if text.startswith(prefix):
                lengths[valid_count] = len(prefix)
            else:
                valid_count -= 1
        return lengths.setdefault(token_count, lengths[valid_count])

    def find_token(character_index: int) -> int:
        return bisect_left(range(1, len(ids)), character_index + 1, key=count_characters)

    values = [0.0] * len(ids)
    for start, end, value in spans:
        for index in range(find_token(start), find_token(end - 1) + 1):
            values[index] += value
    return values
