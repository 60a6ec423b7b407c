"""IterResearch (arXiv 2511.07327): a search agent whose context does not grow with the number of turns.

Each prompt holds only the question, the report that the previous turn wrote, and the last action with its result. So
each turn is its own segment. The tags and the search tool are ours, and the paper's discounted reward is omitted.

python -m examples.search_task runs/people
export CORPUS=runs/people/corpus.jsonl
plainrl multi_turn --agent examples/agents/iter_research.py:run_agent --environment-variables CORPUS \
    --dataset runs/people/train.jsonl --stop '</search>' '</answer>' --max-turns 4
"""

import os
import re
from typing import Any

from openai import OpenAI

from plainrl.data import get_prompt_text
from plainrl.environments.search import Corpus, Search

CORPUS = Corpus(os.environ["CORPUS"])
INSTRUCTION = "First write all that you know so far as <report>your notes</report>. You will see nothing else again."
REPORT = re.compile(r"<report>(.*?)</report>", re.DOTALL)
ACTION = re.compile(r"<search>.*?</search>", re.DOTALL)


def run_agent(base_url: str, api_key: str, row: dict[str, Any]) -> float:
    client = OpenAI(base_url=base_url, api_key=api_key)
    search = Search(CORPUS)
    question = get_prompt_text(search.reset(0, row)[0])
    report = last_interaction = "None."
    while True:
        prompt = f"{question} {INSTRUCTION}\n\nReport: {report}\n\nLast action and result: {last_interaction}"
        completion = client.chat.completions.create(model="policy", messages=[{"role": "user", "content": prompt}])
        reply = completion.choices[0].message.content or ""
        action = REPORT.sub("", reply)
        result, reward, is_done, _, _ = search.step(action)
        if is_done:
            return reward
        report = "".join(REPORT.findall(reply)[-1:]) or report
        last_interaction = "\n".join([*ACTION.findall(action)[:1], result])
