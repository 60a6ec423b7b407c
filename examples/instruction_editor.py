"""An editor for the task `instructions`: it rewrites a model's own sentences in the format that the prompt requires.

A small model never samples most of these formats, so a reward alone cannot reinforce them. The editor supplies the
format, and the model supplies the content. Instructions that require keywords or more text are left to the reward.
follow_instructions.py uses it.
"""

import json
import re
from itertools import pairwise
from typing import Any

Row = dict[str, Any]

MARKUP_PATTERN = r'^\s*(-|\d+\.) |[*"{}<>#]'  # removed, so that only the requested markup remains
BOILERPLATE_PATTERN = r"sorry|apolog|\bAI\b|language model|\bI (cannot|can't)|help you|^sure\b|\["
PLACEHOLDERS = ("From [your name]", "in [your town]", "on [date]", "for [reader]")


def edit_response(response: str, row: Row) -> str:
    """Format the response's complete sentences as the row requires. Return "" if there are too few of them."""
    instructions = {kind.partition(":")[2]: kwargs for kind, kwargs in zip(row["instruction_id_list"], row["kwargs"])}
    sentences = apply_limits(extract_sentences(response, row["prompt"]), instructions)
    if len(sentences) < 2:
        return ""
    if "number_highlighted_sections" in instructions:
        sentences = highlight_words(sentences, instructions["number_highlighted_sections"]["num_highlights"])
    postscript = ""
    if "postscript" in instructions:
        postscript = f"{instructions['postscript']['postscript_marker']} {sentences.pop()}"
    title = f"<<The {row['topic'].title()}>>" if "title" in instructions else ""
    signature = " ".join(PLACEHOLDERS[: instructions.get("number_placeholders", {}).get("num_placeholders", 0)])
    request = instructions.get("repeat_prompt", {}).get("prompt_to_repeat", "")
    end_phrase = instructions.get("end_checker", {}).get("end_phrase", "")
    if not (body := apply_layout(sentences, instructions)):
        return ""
    return apply_text_style(
        "\n\n".join(filter(None, [request, title, body, signature, postscript, end_phrase])), instructions
    )


def extract_sentences(response: str, prompt: str) -> list[str]:
    """The response's complete sentences, without markup, boilerplate, duplicates or copies of the prompt."""
    text = re.sub(MARKUP_PATTERN, "", response, flags=re.MULTILINE)
    text = re.sub(r",\s*\n", ", ", text)  # any other line without a full stop is a heading, and is dropped
    sentences = dict.fromkeys(" ".join(sentence.split()) for sentence in re.findall(r"\w[^.!?\n]*[.!?]", text))
    candidates = [sentence for sentence in sentences if len(sentence.split()) > 2 and sentence not in prompt]
    return [sentence for sentence in candidates if not re.search(BOILERPLATE_PATTERN, sentence, re.IGNORECASE)]


def apply_limits(sentences: list[str], instructions: dict[str, Row]) -> list[str]:
    """Drop the sentences that have a forbidden word, and those that would make the text too long."""
    for word in instructions.get("forbidden_words", {}).get("forbidden_words", []):
        sentences = [sentence for sentence in sentences if not re.search(rf"\b{word}\b", sentence, re.IGNORECASE)]
    if instructions.get("number_sentences", {}).get("relation") == "less than":
        sentences = sentences[: instructions["number_sentences"]["num_sentences"] - 1]
    if instructions.get("number_words", {}).get("relation") == "less than":
        while len(re.findall(r"\w+", " ".join(sentences))) >= instructions["number_words"]["num_words"]:
            sentences = sentences[:-1]
    return sentences


def highlight_words(sentences: list[str], count: int) -> list[str]:
    """Put asterisks around the longest words."""
    words = dict.fromkeys(re.findall(r"(?<= )[a-zA-Z]+\b(?!['-])", " ".join(sentences)))
    for word in sorted(words, key=len, reverse=True)[: count + 1]:
        sentences = [re.sub(rf"(?<= ){word}\b", f"*{word}*", sentence) for sentence in sentences]
    return sentences


def apply_layout(sentences: list[str], instructions: dict[str, Row]) -> str:
    """The sentences as bullets, sections, paragraphs or two answers, or else as one paragraph."""
    if kwargs := instructions.get("number_bullet_lists"):
        return "\n".join(f"* {part}" for part in partition_sentences(sentences, kwargs["num_bullets"]))
    if kwargs := instructions.get("multiple_sections"):
        parts = enumerate(partition_sentences(sentences, kwargs["num_sections"]), 1)
        return "\n\n".join(f"{kwargs['section_spliter']} {number}\n{part}" for number, part in parts)
    if kwargs := instructions.get("number_paragraphs"):
        return "\n***\n".join(partition_sentences(sentences, kwargs["num_paragraphs"]))
    if "two_responses" in instructions:
        return "\n******\n".join(partition_sentences(sentences, 2))
    return " ".join(sentences)


def partition_sentences(sentences: list[str], count: int) -> list[str]:
    """Split the sentences into `count` parts of nearly equal size. Return [] if there are fewer than `count`."""
    if len(sentences) < count:
        return []
    boundaries = [len(sentences) * index // count for index in range(count + 1)]
    return [" ".join(sentences[start:end]) for start, end in pairwise(boundaries)]


def apply_text_style(text: str, instructions: dict[str, Row]) -> str:
    """Apply the instructions that affect the entire text."""
    if "no_comma" in instructions:
        text = text.replace(",", "")
    if "english_lowercase" in instructions:
        return text.lower()
    if "english_capital" in instructions:
        return text.upper()
    if "quotation" in instructions:
        return f'"{text}"'
    if "json_format" in instructions:
        return json.dumps({"response": text}, ensure_ascii=False)
    return text
