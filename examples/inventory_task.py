"""Create questions about the random database of `inventory_tools.py`, which no model can answer without reading it.

python -m examples.inventory_task runs/inventory
"""

import random
import sys
from pathlib import Path

import tyro
from transformers.utils import get_json_schema

from examples.inventory_tools import PART_IDS, calculate, run_sql
from examples.search_task import write_jsonl
from plainrl.data.rows import Row

# Each question, with the column that it reads and the operator that combines that value with `count`.
QUESTIONS = {
    "What do {count} units of part {part_id} cost?": ("price", "*"),
    "What do {count} units of part {part_id} weigh?": ("weight", "*"),
    "We sell {count} units of part {part_id}. How many remain?": ("stock", "-"),
    "We buy {count} units of part {part_id}. How many do we have?": ("stock", "+"),
}
SPLIT_SIZES = {"demonstrations": 64, "train": 736, "test": 100}  # one question per part


def create_call_messages(name: str, arguments: Row, result: object) -> list[Row]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": str(result)}]


def create_conversation(part_id: int, rng: random.Random) -> list[Row]:
    """A question, a correct call of each tool with its result, and the answer."""
    template, (column, symbol) = rng.choice(list(QUESTIONS.items()))
    count = rng.randint(11, 99)
    query = f"SELECT {column} FROM parts WHERE id={part_id}"
    value = run_sql(query)
    expression = f"{value}{symbol}{count}"
    answer = calculate(expression)
    return [
        {"role": "user", "content": template.format(count=count, part_id=part_id)},
        *create_call_messages("run_sql", {"query": query}, value),
        *create_call_messages("calculate", {"expression": expression}, answer),
        {"role": "assistant", "content": str(answer)},
    ]


def main(output_directory: Path, /, seed: int = 0) -> None:
    """Write training and test questions, and demonstrations with tools and, for a control, without them."""
    if output_directory.exists():
        sys.exit(f"error: {output_directory} exists. Choose another directory.")
    rng = random.Random(seed)
    part_ids = rng.sample(PART_IDS, len(PART_IDS))
    splits = {
        name: [create_conversation(part_ids.pop(), rng) for _ in range(size)] for name, size in SPLIT_SIZES.items()
    }

    output_directory.mkdir(parents=True)
    for name in ("train", "test"):
        rows = [{"question": messages[0]["content"], "answer": messages[-1]["content"]} for messages in splits[name]]
        write_jsonl(output_directory / f"{name}.jsonl", rows)
    tools = [get_json_schema(run_sql), get_json_schema(calculate)]
    demonstrations = splits["demonstrations"]
    write_jsonl(
        output_directory / "calls.jsonl", [{"messages": messages, "tools": tools} for messages in demonstrations]
    )
    write_jsonl(
        output_directory / "no_calls.jsonl", [{"messages": [first, last]} for first, *_, last in demonstrations]
    )
    print(f"Wrote {len(PART_IDS):,} questions to {output_directory}")


if __name__ == "__main__":
    tyro.cli(main)
