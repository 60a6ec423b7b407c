"""Create a corpus about fictional people, and questions that no model can answer without searching it.

Eight demonstrations teach SmolLM2-135M-Instruct the tags before RL. The test questions are about other people.

python -m examples.search_task runs/people
plainrl sft --dataset runs/people/demonstrations.jsonl --system-prompt "Be brief." \
    --steps 2 --prompts-per-step 4 --learning-rate 5e-5 --eval-every 0 --run-dir runs/warm
plainrl multi_turn --model runs/warm/model --environment search --corpus runs/people/corpus.jsonl \
    --dataset runs/people/train.jsonl --eval-dataset runs/people/test.jsonl --max-turns 2 --max-new-tokens 16 \
    --steps 20 --temperature 0.7 --update-epochs 1 --learning-rate 2e-5

As a control, pass `--corpus runs/people/blank.jsonl`, so that searches return nothing. The passages are worded to make
copying the answer easy.
"""

import json
import random
import sys
from pathlib import Path

import tyro

from plainrl.data.rows import Row
from plainrl.environments.search import Corpus, Search

# Each question, and the sentence of a person's passage that answers it.
FACTS = {
    "Where was {} born?": "Born in {}.",
    "Who taught {}?": "Taught by {}.",
    "Whom did {} marry?": "Married to {}.",
}
SPLIT_SIZES = {"demonstrations": 8, "train": 500, "test": 100}  # one question per person


def generate_names(rng: random.Random) -> list[str]:
    """The names are unique, so no answer gives information about another."""
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    names = [(first + second + end).title() for first in syllables for second in syllables for end in "nr"]
    return rng.sample(names, len(names))


def create_demonstration(row: Row, corpus: Corpus) -> Row:
    """A correct episode, generated with the environment so that its text matches the observations during RL."""
    search = Search(corpus)
    messages, _ = search.reset(0, row | {"prompt": row["question"]})
    query = f"<search>{row['person']}</search>"
    observation, *_ = search.step(query)
    messages.append({"role": "assistant", "content": query})
    messages.append({"role": "user", "content": observation})
    messages.append({"role": "assistant", "content": f"<answer>{row['answer']}</answer>"})
    return {"messages": messages}


def write_jsonl(path: Path, rows: list[Row]) -> None:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")


def main(out: Path, /, seed: int = 0) -> None:
    """Write a corpus, demonstrations, training and test questions, and a blank corpus for a control."""
    if out.exists():
        sys.exit(f"error: {out} exists. Choose another directory.")
    rng = random.Random(seed)
    names = generate_names(rng)
    passages = []
    questions: dict[str, list[Row]] = {split: [] for split in SPLIT_SIZES}
    for split, count in SPLIT_SIZES.items():
        for _ in range(count):
            person = names.pop()
            answers = {question: names.pop() for question in FACTS}
            sentences = [FACTS[question].format(answer) for question, answer in answers.items()]
            rng.shuffle(sentences)  # otherwise its position would reveal the answer
            passages.append({"contents": f"{person}\n{' '.join(sentences)}"})
            template = rng.choice(list(FACTS))
            questions[split].append(
                {"question": template.format(person), "answer": answers[template], "person": person}
            )

    out.mkdir(parents=True)
    write_jsonl(out / "corpus.jsonl", passages)
    write_jsonl(out / "blank.jsonl", [{"contents": "Empty"}])
    write_jsonl(out / "train.jsonl", questions["train"])
    write_jsonl(out / "test.jsonl", questions["test"])
    corpus = Corpus(str(out / "corpus.jsonl"))
    write_jsonl(
        out / "demonstrations.jsonl", [create_demonstration(row, corpus) for row in questions["demonstrations"]]
    )
    print(f"Wrote {len(passages):,} passages, with a question about each, to {out}")


if __name__ == "__main__":
    tyro.cli(main)
