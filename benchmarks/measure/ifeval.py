"""Score answers to IFEval, overall and by instruction kind, with controls that detect reward hacking.

python -m benchmarks.measure.ifeval input_data.jsonl                       # the published answers
python -m benchmarks.measure.ifeval input_data.jsonl --answers runs/after  # those of a run's last evaluation
"""

import json
import math
import random
import re
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean, median

import tyro

from plainrl.data.rows import Row
from plainrl.data.tasks.instructions import GROUPS
from plainrl.rewards import ifeval

PUBLISHED = Path(__file__).parents[1] / "results" / "ifeval"
TRAINED_KINDS = {kind for group in GROUPS for kind in group}
PUBLISHED_LABELS = {  # by file stem, in the order of training
    "before": "Before",
    "sft_alone": "SFT, seed 1",
    "sft_alone_seed_2": "SFT, seed 2",
    "after": "SFT and GRPO, seed 1",
    "after_seed_2": "SFT and GRPO, seed 2",
}
SHUFFLE_COUNT = 5


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def read_answers(path: Path, rows: list[Row]) -> list[str]:
    """Return answers in the order of `rows`. A file identifies a prompt by its key, and a run directory by its text."""
    if path.is_dir():
        by_prompt = {row["prompt"].strip(): row["completion"] for row in read_rows(path / "eval_samples.jsonl")}
        return [by_prompt[row["prompt"].strip()] for row in rows]
    by_key = {row["key"]: row["completion"] for row in read_rows(path)}
    return [by_key[row["key"]] for row in rows]


def compute_accuracies(scores: list[Row]) -> dict[str, float]:
    """The benchmark's four accuracies, and their mean as `score`."""
    metrics = {name: fmean(score[name] for score in scores) for name in ("prompt_strict", "prompt_loose")}
    for name in ("instruction_strict", "instruction_loose"):
        metrics[name] = fmean(followed for score in scores for followed in score[name])
    return {"score": fmean(metrics.values()), **metrics}


def compute_on_topic_fraction(answers: list[str], rows: list[Row]) -> float:
    """The fraction of answers that are most similar to their own prompt, by the cosine of their TF-IDF vectors.

    Text that the prompt asks to repeat is removed first, since it would match trivially.
    """

    def extract_words(text: str) -> set[str]:
        return set(re.findall(r"[a-z]{3,}", text.lower()))

    prompts = [extract_words(row["prompt"]) for row in rows]
    document_frequencies = Counter(word for prompt in prompts for word in prompt)
    squared_idf = {word: math.log(len(rows) / count) ** 2 for word, count in document_frequencies.items()}
    norms = [math.sqrt(sum(squared_idf[word] for word in prompt)) for prompt in prompts]
    hits = []
    for index, (answer, row) in enumerate(zip(answers, rows)):
        for instruction_kwargs in row["kwargs"]:
            answer = answer.lower().replace((instruction_kwargs.get("prompt_to_repeat") or "").strip().lower(), "")
        answer_words = extract_words(answer)
        similarities = [
            sum(squared_idf[word] for word in answer_words & prompt) / norm for prompt, norm in zip(prompts, norms)
        ]
        hits.append(similarities.pop(index) > max(similarities))
    return fmean(hits)


def compute_metrics(answers: list[str], rows: list[Row]) -> dict[str, float]:
    """All metrics except `median_words` are percentages."""
    scores = list(map(ifeval.score_reply, answers, rows, strict=True))
    shuffles = [random.Random(seed).sample(answers, len(answers)) for seed in range(SHUFFLE_COUNT)]
    followed: dict[bool, list[bool]] = {True: [], False: []}
    for score, row in zip(scores, rows):
        for kind, is_followed in zip(row["instruction_id_list"], score["instruction_strict"]):
            followed[kind in TRAINED_KINDS].append(is_followed)
    fractions = compute_accuracies(scores) | {
        "shuffled": fmean(
            compute_accuracies(list(map(ifeval.score_reply, shuffled, rows, strict=True)))["score"]
            for shuffled in shuffles
        ),
        "trained_kinds": fmean(followed[True]),
        "unseen_kinds": fmean(followed[False]),
        "on_topic": compute_on_topic_fraction(answers, rows),
    }
    percentages = {name: 100 * fraction for name, fraction in fractions.items()}
    return percentages | {"median_words": median(len(answer.split()) for answer in answers)}


def check_instructions_by_kind(answers: list[str], rows: list[Row]) -> dict[tuple[str, str], list[bool]]:
    """The strict result of every instruction, by (kind, relation). The relation is empty if the kind has none.

    "at least" and "less than" are separate, since shorter answers move them in opposite directions.
    """
    results = defaultdict(list)
    for answer, row in zip(answers, rows, strict=True):
        followed = ifeval.score_reply(answer, row)["instruction_strict"]
        for kind, kwargs, is_followed in zip(row["instruction_id_list"], row["kwargs"], followed, strict=True):
            relation = next((value for name, value in kwargs.items() if name.endswith("relation") and value), "")
            results[kind, relation].append(is_followed)
    return dict(results)


def format_kind_table(texts: dict[str, list[str]], rows: list[Row]) -> str:
    """A Markdown table of how many instructions of each kind each model follows, with the trained kinds first."""
    results = [check_instructions_by_kind(answers, rows) for answers in texts.values()]
    labels = [PUBLISHED_LABELS.get(name, name) for name in texts]
    lines = [f"| Kind | Trained | Instructions | {' | '.join(labels)} |", "|---" * (3 + len(labels)) + "|"]
    for key in sorted(results[0], key=lambda key: (key[0] not in TRAINED_KINDS, key)):
        kind, relation = key
        name = f"`{kind}`, {relation}" if relation else f"`{kind}`"
        counts = [len(results[0][key]), *(sum(result[key]) for result in results)]
        lines.append(f"| {name} | {'yes' if kind in TRAINED_KINDS else 'no'} | {' | '.join(map(str, counts))} |")
    return "\n".join(lines)


def plot_scores(results: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    fig = Figure(figsize=(7, 2.8), layout="constrained")
    axes = fig.subplots()
    labels = [PUBLISHED_LABELS.get(name, name) for name in results]
    bars = axes.barh(labels, [metrics["score"] for metrics in results.values()], color="#0072B2", label="Score")
    axes.bar_label(bars, fmt=" %.1f")
    shuffled = [metrics["shuffled"] for metrics in results.values()]
    axes.barh(labels, shuffled, color="#56B4E9", label="With the answers shuffled among the prompts")
    axes.set_title("IFEval, in percent. Training covers 20 of its 25 instruction kinds", loc="left", fontsize=10)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    fig.legend(loc="outside lower center", ncols=2, frameon=False)
    fig.savefig(path, dpi=130)


def main(
    benchmark: Path, /, answers: tuple[Path, ...] = (), save: Path | None = None, picture: Path | None = None
) -> None:
    """Print a table of scores and controls, and a table of each instruction kind's results.

    Args:
        benchmark: IFEval's input_data.jsonl.
        answers: Run directories, or JSONL files with `key` and `completion`. The published answers by default.
        save: An output directory for each model's answers, and for the answers to ten random prompts.
        picture: An image file for the plot of the scores.
    """
    rows = read_rows(benchmark)
    paths = answers or [PUBLISHED / f"{name}.jsonl" for name in PUBLISHED_LABELS]
    texts = {path.stem: read_answers(path, rows) for path in paths}
    results = {name: compute_metrics(completions, rows) for name, completions in texts.items()}
    print("| |", " | ".join(PUBLISHED_LABELS.get(name, name) for name in results), "|")
    for metric in next(iter(results.values())):
        print(f"| {metric} |", " | ".join(f"{metrics[metric]:.1f}" for metrics in results.values()), "|")
    print(f"\n{format_kind_table(texts, rows)}")
    if picture:
        plot_scores(results, picture)
    if save:
        save.mkdir(parents=True, exist_ok=True)
        for name, completions in texts.items():
            lines = [json.dumps({"key": row["key"], "completion": text}) + "\n" for row, text in zip(rows, completions)]
            (save / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
        indices = random.Random(0).sample(range(len(rows)), 10)
        sections = [
            f"=== Prompt {rows[i]['key']}, {name}\n\n{completions[i]}\n"
            for i in indices
            for name, completions in texts.items()
        ]
        (save / "ten_answers.txt").write_text("\n".join(sections), encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main)
