"""The `math` and `math-strict` rewards: 1 if the final answer equals the row's ground truth, otherwise 0."""

import re
from typing import Any

from plainrl.data.messages import get_prompt_text
from plainrl.data.rows import Row, try_parse_json
from plainrl.rewards import math_reward
from plainrl.rewards.ifeval import reject_function_name_layout
from plainrl.rewards.thinking import get_replies_after_reasoning
from plainrl.rewards.validation import require_in_rows, validate_each_row

HINT = "name a column of final answers with --answer-column, or choose another --reward, such as judge"
PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def reject_json_object(row: Row) -> None:
    reject_function_name_layout(row)
    if isinstance(value := try_parse_json(row.get("answer")), dict) and value:
        raise ValueError(f"the answer is a JSON object with the keys {', '.join(value):.80}; {HINT}")


def is_valid_answer(answer: str) -> bool:
    """Whether `answer` passes every check of `validate_rows`. False only means that it needs those checks."""
    if PLAIN_NUMBER.fullmatch(answer):
        return True
    is_parsable = not answer.lstrip().startswith("{") and bool(math_reward.parse_ground_truths(answer))
    return is_parsable and not math_reward.is_prose(answer)


class MathReward:
    is_binary = True
    is_strict = False

    def validate_rows(self, rows: list[Row]) -> None:
        # Each distinct answer is parsed once, since parsing every row of a large dataset would take minutes.
        valid_answers = set(filter(is_valid_answer, {str(row.get("answer", "")) for row in rows} - {"None"}))
        other_rows = [row for row in rows if str(row.get("answer")) not in valid_answers]
        validate_each_row(other_rows, "an answer, as text or a number", reject_json_object)
        require_in_rows(other_rows, "an answer, as text or a number", math_reward.has_ground_truth, HINT)
        prose_answers = [answer for row in other_rows if math_reward.is_prose(answer := str(row["answer"]))]
        if len(prose_answers) > len(rows) / 2:
            raise ValueError(f"cannot verify prose answers, such as {prose_answers[0][:60]!r}; {HINT}")

    def __call__(self, completions: list[Any], rows: list[Row], opens_thinking: list[bool | None]) -> list[float]:
        replies = get_replies_after_reasoning(completions, opens_thinking)
        return list(map(self.score_reply, replies, rows, strict=True))

    def score_reply(self, reply: str, row: Row) -> float:
        if row.get("decimal_comma"):
            reply = re.sub(r"(?<![\d.])([\d.]*\d)\{?,\}?(?=\d)", lambda match: match[1].replace(".", "") + ".", reply)
        question = get_prompt_text(row.get("prompt") or "")
        ground_truths = map(str, row.get("accepted_answers") or [row["answer"]])
        return max(math_reward.score(reply, expected, self.is_strict, question=question) for expected in ground_truths)


class StrictMathReward(MathReward):
    """Accept only an answer that is marked as final."""

    is_strict = True
