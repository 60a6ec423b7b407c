"""Hold out whole documents. Rows with one `document_id` share text, so one's prompt may contain another's answer."""

import hashlib
from collections.abc import Collection, Sequence

from plainrl.data.prompt import Prompt


def get_document_key(prompt: Prompt) -> bytes:
    """A hash that is equal for the rows of one document. A row without a `document_id` is its own document."""
    document_id = prompt.row.get("document_id")
    return prompt.fingerprint if document_id in (None, "") else hashlib.blake2b(repr(document_id).encode()).digest()


def has_documents(prompts: Sequence[Prompt]) -> bool:
    return any("document_id" in prompt.row for prompt in prompts)


def count_held_out(item_count: int) -> int:
    """A fifth of the items, or one of 3 or 4."""
    return max(item_count // 5, 1) if item_count > 2 else 0


def select_eval_documents(prompts: Sequence[Prompt]) -> set[bytes]:
    """The fingerprints of the prompts in the documents that may be held out."""
    keys = list(map(get_document_key, prompts))
    sorted_keys = sorted(set(keys))
    eval_keys = set(sorted_keys[: count_held_out(len(sorted_keys))])
    train_hashes = {prompt.fingerprint for prompt, key in zip(prompts, keys) if key not in eval_keys}
    return {prompt.fingerprint for prompt in prompts} - train_hashes


def match_documents(prompts: Sequence[Prompt], fingerprints: Collection[bytes]) -> set[bytes]:
    """The fingerprints of the prompts that share a document with one of `fingerprints`."""
    keys = {get_document_key(prompt) for prompt in prompts if prompt.fingerprint in fingerprints}
    return {prompt.fingerprint for prompt in prompts if get_document_key(prompt) in keys}
