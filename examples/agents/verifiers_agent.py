"""Run `verifiers_rollout.py` in another virtual environment, since verifiers requires an older openai package.

uv venv .venv-verifiers && uv pip install --python .venv-verifiers verifiers renderers==0.4.1
plainrl multi_turn --agent examples/agents/verifiers_agent.py:run_agent --dataset examples/questions.csv
"""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

COMMAND = [".venv-verifiers/bin/python", str(Path(__file__).with_name("verifiers_rollout.py"))]


def run_agent(base_url: str, api_key: str, row: dict[str, Any]) -> float:
    task = json.dumps({"prompt": row["prompt"], "answer": str(row["answer"])})
    variables = os.environ | {"POLICY_URL": base_url, "POLICY_API_KEY": api_key}  # other users can read an argument
    result = subprocess.run(COMMAND, input=task, env=variables, stdout=subprocess.PIPE, text=True, check=True)
    return float(result.stdout.splitlines()[-1])
