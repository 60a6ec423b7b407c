"""Apply --eval-prompt-template to a held-out split."""

from dataclasses import replace
from typing import Any

from plainrl.data.loading import (
    get_dataset_label,
    get_read_options,
    get_source_names,
    load_rows,
    tokenize_distinct_rows,
)
from plainrl.data.prompt import Prompt
from plainrl.data.rows import get_original_columns
from plainrl.data.source import DataSource
from plainrl.errors import InputError


def apply_eval_template(held_out: list[Prompt], data_source: DataSource, tokenizer: Any) -> list[Prompt]:
    """Rebuild the prompts of `held_out` from their rows.

    The split hashes the prompts' text, so a split of the templated prompts would contain training problems.
    """
    data_source = replace(data_source, prompt_template=data_source.eval_prompt_template or None)
    prompts = list(held_out)
    for spec, source in zip(data_source.dataset, get_source_names(data_source.dataset)):
        rows = {repr(get_original_columns(row)): row for row in load_rows(spec, get_read_options(data_source))}
        indices = [index for index, prompt in enumerate(held_out) if prompt.source == source]
        selected = [rows[repr(get_original_columns(held_out[index].row))] for index in indices]
        label = get_dataset_label(spec)
        encoded = tokenize_distinct_rows(label, selected, source, data_source, tokenizer, False) if selected else []
        for index, prompt in zip(indices, encoded):
            if not prompt.ids:
                limit = data_source.prompt_limit
                raise InputError(f"{label}: --eval-prompt-template makes a prompt exceed {limit} tokens. Shorten it.")
            prompts[index] = replace(prompt, verify=held_out[index].verify)
    return prompts
