"""Select supervised examples from a run's samples.jsonl."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from plainrl.data.chat_format import decode_completion, make_prompts
from plainrl.data.prompt import Prompt
from plainrl.data.replies import TokenizedReply
from plainrl.data.rows import Row, RowWithLocation
from plainrl.data.source import DataSource
from plainrl.errors import InputError
from plainrl.runs.config import read_config

SAMPLE_COLUMNS = {"prompt_ids", "completion_ids", "reward"}
MAX_SAMPLES_PER_PROMPT = 4  # with no cap, easy prompts would dominate


def validate_sample_tokenizer(name: str, located_rows: list[RowWithLocation], tokenizer: Any) -> None:
    for location, row in located_rows:
        # An earlier release logged the text without some special tokens.
        texts = (
            tokenizer.decode(row["completion_ids"], skip_special_tokens=True),
            decode_completion(tokenizer, row["completion_ids"]),
        )
        if "sampled" not in row and not any(text.startswith(row["completion"]) for text in texts):
            raise InputError(f"{name}, {location} was sampled with another tokenizer. Pass that run's --model.")


def validate_sample_prompts(name: str, rows: list[Row], tokenizer: Any, data_source: DataSource) -> None:
    """The logged prompts are trained on unchanged, so they must be those that the trained model will get."""
    if data_source.prompt_template and len(data_source.dataset + data_source.eval_dataset) == 1:
        raise InputError(f"--prompt-template cannot change the logged prompts of {name}. Remove the flag.")
    settings = data_source.system_prompt, data_source.chat_template_kwargs
    prompts = make_prompts(rows, name, tokenizer, *settings, data_source.prompt_limit)
    if any(prompt.ids == row["prompt_ids"] for prompt, row in zip(prompts, rows)):
        return
    flags = read_config(Path(name).parent).get("args", {})
    if "environment" in flags and settings == (flags.get("system_prompt"), flags.get("chat_template_kwargs")):
        return  # an agent's prompt may have tools, which are not logged
    hint = "Pass that run's --system-prompt, --chat-template and --chat-template-kwargs."
    raise InputError(
        f"{name} was sampled with other prompt settings, as in {tokenizer.decode(rows[0]['prompt_ids'])!r:.200}. {hint}"
    )


def split_sample(row: Row, source: str) -> list[TokenizedReply]:
    """The segments of a sample, in the order of their last model calls. Only an episode can have several."""
    ids, sampled = row["completion_ids"], row.get("sampled", [])
    segments = {0: TokenizedReply(Prompt(row["prompt_ids"], {}, source))}
    position = 0
    for turn in row.get("turns") or [{"span": (0, len(ids))}]:
        index, (start, end) = turn.get("segment", 0), turn["span"]
        if index not in segments:  # the tokens before the call are its entire prompt
            segments[index] = TokenizedReply(Prompt(ids[position:start], {}, source))
            position = start
        segment = segments[index] = segments.pop(index)
        flags = enumerate(sampled[position:end], len(segment.ids))
        segment.masked_indices += [token_index for token_index, is_sampled in flags if not is_sampled]
        segment.ids += ids[position:end]
        position = end
    return list(segments.values())


def get_correct_rows(name: str, rows: list[Row]) -> list[Row]:
    """The rows that the primary reward calls correct. As for pass@k, every score of that reward must be a verdict."""
    # In a log without `task_reward`, the primary reward of a source is the first in its row with the most parts.
    by_part_count = sorted(rows, key=lambda row: len(row.get("parts", {})))
    primary_names = {row.get("source"): next(iter(row.get("parts", {})), None) for row in by_part_count}
    correct_rows = []
    for row in rows:
        primary_name = primary_names[row.get("source")]
        score = row.get("task_reward", row["parts"].get(primary_name) if row.get("parts") else row["reward"])
        if score is not None and not row.get("is_verdict", score in (0, 1, -1)):
            hint = "Log samples whose first --reward gives 1 or 0, or train on pairs with dpo."
            raise InputError(f"{name} has the reward {score}, which does not mean correct or incorrect. {hint}")
        if score is not None and score >= 1:
            correct_rows.append(row)
    return correct_rows


def select_samples(name: str, rows: list[Row], stage: str, is_legacy: bool) -> list[list[Row]]:
    """The rows of each example: one correct sample for SFT, or else a group's best and worst sample."""
    rows = [row for row in rows if row["reward"] is not None]
    groups = defaultdict(list)
    for row in rows:
        groups[None if stage == "sft" else (row["step"], row["group"]), *row["prompt_ids"]].append(row)
    examples = []
    if stage == "sft":
        if is_legacy:
            correct_rows = [row for row in rows if next(iter(row.get("parts", {}).values()), row["reward"]) >= 1]
        else:
            correct_rows = get_correct_rows(name, rows)
        usable_ids = {id(row) for row in correct_rows if not row.get("truncated")}
        for group in groups.values():
            distinct = {tuple(row["completion_ids"]): row for row in group if id(row) in usable_ids}
            examples += [[row] for row in list(distinct.values())[:MAX_SAMPLES_PER_PROMPT]]
    else:
        rankings = [sorted(group, key=lambda row: row["reward"]) for group in groups.values()]
        examples = [[ranked[-1], ranked[0]] for ranked in rankings if ranked[-1]["reward"] > ranked[0]["reward"]]
    if not examples:
        reason = "no correct answer" if stage == "sft" else "no group whose rewards differ"
        raise InputError(f"{name} contains {reason}. Pass the samples of a run with --log-samples -1.")
    return examples
