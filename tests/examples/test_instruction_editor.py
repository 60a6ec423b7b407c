"""The cold start of examples/follow_instructions.py."""

import random

import pytest

from examples import follow_instructions
from examples.instruction_editor import edit_response

RESPONSE = """Sure, here it is:

**Owls** hunt at night, when other birds are asleep. They hear a mouse under deep snow.
Their soft feathers make no sound in flight. Many of them nest in hollow trees. Some can turn their"""


def create_row(**instructions):
    kinds = [f"any:{kind}" for kind in instructions]
    return {
        "prompt": "Describe the owl.",
        "topic": "owl",
        "instruction_id_list": kinds,
        "kwargs": list(instructions.values()),
    }


@pytest.mark.parametrize(
    "instructions, prefix",
    [
        ({}, "Owls hunt at night, when other"),
        (dict(title={}, no_comma={}, english_lowercase={}), "<<the owl>>\n\nowls hunt at night when other"),
        (dict(number_bullet_lists={"num_bullets": 2}), "* Owls hunt"),
    ],
)
def test_edit_response_keeps_complete_sentences_and_changes_only_format(instructions, prefix):
    text = edit_response(RESPONSE, create_row(**instructions))
    assert text.startswith(prefix)
    assert text.endswith("nest in hollow trees.")


def test_edit_response_returns_empty_string_with_too_few_sentences():
    assert edit_response(RESPONSE, create_row(number_paragraphs={"num_paragraphs": 5})) == ""


def test_runs_on_penalises_only_completions_at_max_tokens():
    max_tokens = follow_instructions.MAX_NEW_TOKENS
    assert follow_instructions.runs_on([[7] * length for length in (1, max_tokens - 1, max_tokens)]) == [0, 0, -0.5]


def test_create_edited_examples_keeps_only_edits_that_follow_instructions():
    responses = [{"request": "Describe the owl.", "topic": "owl", "text": RESPONSE}] * 40
    examples = follow_instructions.create_edited_examples(responses, random.Random(0))
    assert 100 < len(examples) < 40 * follow_instructions.EDITS_PER_RESPONSE
    assert not any("Work in the keywords" in example["prompt"] for example in examples)  # the editor adds no words
    without_commas = [example["completion"] for example in examples if "comma" in example["prompt"].lower()]
    assert without_commas
    assert "," not in "".join(without_commas)
