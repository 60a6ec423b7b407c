"""Load a model's files, and raise `InputError` for a model that would not train correctly."""

import json
import logging
import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from plainrl.errors import InputError, log_message

DEFAULT_MAX_NEW_TOKENS = 512  # enough for a typical answer; used if the task has no limit of its own
# The files of a model directory that determine its behaviour: weights, template, code, tokenizer and configs.
MODEL_FILES = re.compile(
    r".*\.(safetensors|jinja|py|model|tiktoken)"
    r"|(pytorch_model|tokenizer|added_tokens|special_tokens|vocab|merges|chat_template|(generation_)?config\.).*"
)


@dataclass(frozen=True)
class ModelSource:
    """A model's hub id or directory. Each method raises `InputError` for files that would not train correctly."""

    name: str
    trust_remote_code: bool = False

    @property
    def context_length(self) -> float:
        """The maximum sequence length, or infinity if the model has none."""
        return getattr(load_config(self).get_text_config(), "max_position_embeddings", math.inf)

    def load_model(self, as_scorer: bool = False, **options: Any) -> Any:
        """The causal LM or, with `as_scorer`, a sequence classifier. `options` are those of `from_pretrained`."""
        return load_causal_lm(self, as_scorer, **options)

    def load_tokenizer(self, chat_template: str | None = None) -> Any:
        """`chat_template` is a Jinja file that replaces the model's template, or "none"."""
        from transformers import AutoTokenizer

        tokenizer = load_pretrained(AutoTokenizer, self.name, trust_remote_code=self.trust_remote_code)
        if chat_template and chat_template.lower() == "none":
            tokenizer.chat_template = None
        elif chat_template:
            from plainrl.data.files import decode_text

            path = Path(chat_template).expanduser()
            tokenizer.chat_template = decode_text(path.read_bytes(), str(path)) if os.path.isfile(path) else ""
            if "messages" not in tokenizer.chat_template:
                expected = "a Jinja file that reads `messages`, or none"
                raise InputError(f"--chat-template takes {expected}; not {chat_template[:80]!r}")
        return tokenizer

    def validate_token_ids(self, sequences: Iterable[list[int]]) -> None:
        """A tokenizer may have more tokens than its model has embeddings, which is an error only if one is used."""
        vocab_size = load_config(self).get_text_config().vocab_size
        if (max_id := max(map(max, sequences), default=0)) >= vocab_size:
            reason = f"the data has token {max_id}, but {self.name} has embeddings for only {vocab_size}"
            raise InputError(f"{reason}. Resize the model's embeddings, or remove that token from the data.")

    def validate_length(self, length: int, flag: str = "--max-new-tokens") -> None:
        if length > (limit := self.context_length):
            raise InputError(f"the model's limit is {limit} tokens. Lower {flag} or --max-prompt-tokens.")

    def compute_max_length(self, prompts: list[list[int]], max_new_tokens: int) -> int:
        """The maximum length of a prompt and its completion. A completion also ends at the context length."""
        self.validate_token_ids(prompts)
        if max_new_tokens > DEFAULT_MAX_NEW_TOKENS:
            self.validate_length(min(map(len, prompts)) + max_new_tokens)
        return int(min(max(map(len, prompts)) + max_new_tokens, self.context_length))


def load_pretrained(loader: Any, name: str, **options: Any) -> Any:
    """`loader.from_pretrained`, for a config, a tokenizer or a model."""
    if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
        merge = f"peft.AutoPeftModelForCausalLM.from_pretrained({name!r}).merge_and_unload().save_pretrained(DIRECTORY)"
        raise InputError(f"{name} is a LoRA adapter. Pass RUN/model, or merge it and add its tokenizer: {merge}")
    is_tokenizer = "Tokenizer" in loader.__name__
    try:
        loaded = loader.from_pretrained(name, **{"trust_remote_code": False} | options)
        if is_tokenizer and len(loaded) <= len(loaded.all_special_ids):  # the result if there are no tokenizer files
            raise ValueError("it has no vocabulary")
        return loaded
    except Exception as error:  # each file's parser has its own exception types
        if "trust_remote_code" in str(error):
            raise InputError(f"{name} requires custom code. If you trust it, add --trust-remote-code.") from None
        if isinstance(error, MemoryError) or re.search("(out of|allocate) memory", str(error)):
            raise  # not caused by the files
        validate_model_files(name)
        component = "tokenizer.json" if is_tokenizer else "config.json" if "Config" in loader.__name__ else "weights"
        reason = " ".join(str(error).split())[:200]
        reason = f"reading its {component}: {reason}" if Path(name).is_dir() else reason
        hint = "Pass a causal LM's hub id or directory, such as RUN/model."
        raise InputError(f"{name} won't load. {hint} ({reason})") from None


def validate_model_files(name: str) -> None:
    """Raise `InputError` if a weights file or JSON file cannot be parsed, for example after an interrupted copy."""
    model_directory = Path(name) if Path(name).is_dir() else get_cached_model_directory(str(name))
    for file in sorted(model_directory.iterdir()) if model_directory else []:
        try:
            if file.suffix == ".safetensors":
                safe_open(file, "numpy")
            elif file.suffix == ".json" and (MODEL_FILES.fullmatch(file.name) or file.name.endswith(".index.json")):
                json.loads(file.read_bytes()).keys()
        except SafetensorError, ValueError, AttributeError:
            raise InputError(f"{file} is damaged or truncated. Copy or download it again.") from None


def load_config(source: ModelSource) -> Any:
    from transformers import AutoConfig

    config = load_pretrained(AutoConfig, source.name, trust_remote_code=source.trust_remote_code)
    if "quantization_config" in config.to_dict() | config.get_text_config().to_dict():
        raise InputError(f"{source.name} is quantised, so it can't be trained or saved. Use its unquantised version.")
    return config


def load_causal_lm(source: ModelSource, as_scorer: bool = False, **options: Any) -> Any:
    """Load and validate a model.

    transformers alone would initialise missing weights randomly, and ignore a damaged generation config.
    With `as_scorer`, a scalar head replaces the LM head. It is newly initialised, except in a saved reward model.
    """
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    load_config(source)
    validate_model_files(source.name)
    options |= dict(trust_remote_code=source.trust_remote_code, output_loading_info=True, ignore_mismatched_sizes=True)
    logging.getLogger("transformers.modeling_utils").addFilter(filter_load_report)
    if as_scorer:
        model, loading_info = load_pretrained(AutoModelForSequenceClassification, source.name, num_labels=1, **options)
        if "score" not in dict(model.named_children()):
            raise InputError(f"{source.name} is not a decoder, so its last token can't score a text. Pass a causal LM.")
        loading_info["missing_keys"] -= {"score.weight"}
        loading_info["unexpected_keys"] -= {"lm_head.weight"}
    else:
        model, loading_info = load_pretrained(AutoModelForCausalLM, source.name, **options)
    invalid_keys = {
        "missing": loading_info["missing_keys"],
        "with a different shape": [key for key, *_ in loading_info["mismatched_keys"]],
    }
    if not model.config.to_dict().get("num_nextn_predict_layers"):  # an extra layer for speculative decoding
        invalid_keys["in extra layers"] = [
            key for key in loading_info["unexpected_keys"] if is_extra_layer_key(key, model)
        ]
    for problem, keys in invalid_keys.items():
        if keys:
            reason = f"{len(keys)} {problem}, such as {min(keys)}"
            hint = "Use both from the same checkpoint."
            raise InputError(f"the weights of {source.name} don't match its config.json: {reason}. {hint}")
    if unused_keys := loading_info["unexpected_keys"]:
        log_message(f"note: {source.name} has weights that its architecture does not use, such as {min(unused_keys)}")
    if model.config.get_text_config().to_dict().get("output_router_logits"):  # only the pre-training loss uses them
        model.config.get_text_config().output_router_logits = False
    if model.base_model is model:  # Llama 4 misnames its backbone
        model.base_model_prefix = "model"
    return model


def filter_load_report(record: logging.LogRecord) -> bool:
    """Drop transformers' load report, since `load_causal_lm` reports the same problems in one line."""
    return "LOAD REPORT" not in record.getMessage()


def is_extra_layer_key(key: str, model: Any) -> bool:
    """Whether `key` has a layer index that is out of range, such as 12 in a model with 12 layers."""
    match = re.match(r"(.+?)\.(\d+)\.", key)
    modules = dict(model.named_modules())
    return match is not None and match[1] in modules and f"{match[1]}.{match[2]}" not in modules


def get_cached_model_directory(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not a valid hub id
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return Path(config).parent
    return None
