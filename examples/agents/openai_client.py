"""Your own loop over the `openai` client, with the tools and the questions of `inventory_task.py`.

plainrl multi_turn --agent examples/agents/openai_client.py:run_agent --model MODEL --dataset runs/inventory/train.jsonl
"""

import json
from typing import Any

from openai import OpenAI

from examples.inventory_tools import calculate, run_sql

TOOLS: dict[str, Any] = {"run_sql": run_sql, "calculate": calculate}


def create_schema(name: str, description: str, parameter: str) -> Any:
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


SCHEMAS = [
    create_schema("run_sql", "Reads parts(id, price, weight, stock).", "query"),
    create_schema("calculate", "Evaluates arithmetic.", "expression"),
]


def run_agent(base_url: str, api_key: str, row: dict[str, Any]) -> float:
    """At a limit, the client raises BadRequestError. It is not caught here, so that episode has reward 0."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages: list[Any] = [{"role": "user", "content": row["question"]}]
    while True:
        completion = client.chat.completions.create(model="policy", messages=messages, tools=SCHEMAS)
        message: Any = completion.choices[0].message
        if not message.tool_calls:
            return float(message.content.strip() == row["answer"])
        messages.append(message)
        for call in message.tool_calls:
            try:
                result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            except Exception as error:
                result = f"{type(error).__name__}: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
