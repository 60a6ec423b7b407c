"""A `step` environment that parses its own tool calls. For plain functions, use --tools: see `inventory_tools.py`.

Calls are read in Qwen's format, JSON inside <tool_call> tags. SmolLM2's template has no tools, so give it one:

python -m variants.multi_turn --environment examples/tool_environment.py --max-new-tokens 40 \
    --chat-template examples/tool_template.jinja
"""

import json
import random
import re

ITEMS = ("apples", "bolts", "candles", "drums")
TOOL = {
    "type": "function",
    "function": {
        "name": "count_stock",
        "description": "How many of an item are in stock.",
        "parameters": {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]},
    },
}


class Warehouse:
    def reset(self, seed: int) -> tuple[dict, dict]:
        """The first observation may be a row, as in a dataset. The chat template shows its `tools`."""
        rng = random.Random(seed)
        self.stock = {item: rng.randint(100, 999) for item in ITEMS}
        self.target_item = rng.choice(ITEMS)
        return {"prompt": f"How many {self.target_item} are in stock?", "tools": [TOOL]}, {}

    def step(self, action: str) -> tuple[str | list[dict], float, bool, bool, dict]:
        """Each call gets a `tool` message. A turn without a call is the answer, and its last number is graded."""
        calls = re.findall(r"<tool_call>(.*?)(?:</tool_call>|$)", action, re.DOTALL)
        if calls:
            return [{"role": "tool", "content": self.execute_call(call)} for call in calls], 0.0, False, False, {}
        is_correct = re.findall(r"\d+", action)[-1:] == [str(self.stock[self.target_item])]
        return "", float(is_correct), True, False, {}

    def execute_call(self, call: str) -> str:
        """An invalid call returns an error message. An exception would end the episode without a learning signal."""
        try:
            request = json.loads(call)
            if request["name"] == "count_stock":
                return str(self.stock[request["arguments"]["item"]])
        except ValueError, KeyError, TypeError:
            pass
        return f"Error: call count_stock, with one of {', '.join(ITEMS)} as the item."
