"""Chat with a run's model, using the run's system prompt and chat template."""

import math
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from accelerate import PartialState

from plainrl.cli.show import indent_text, print_text
from plainrl.data.chat_format import make_prompts
from plainrl.errors import InputError, log_message
from plainrl.hardware.devices import prepare_libraries
from plainrl.runs.config import get_prompt_settings, read_config, resolve_stored_path
from utils.models import get_model_source
from utils.sampler import GenerationRequest, TorchSampler
from utils.tokenization import build_stop_criteria, decode_completion, load_tokenizer


@dataclass
class ModelArgs:
    """The fields of `Args` that loading and sampling read. float32 preserves LoRA's small weight updates."""

    model: str
    trust_remote_code: bool
    max_new_tokens: int
    chat_template: str | None = None  # the run's tokenizer already contains its template
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "float32"
    micro_batch_tokens: int = 1024
    share_prefix: bool = True


def load_sampler(model_args: ModelArgs, tokenizer: Any, stop: list[str]) -> TorchSampler:
    model = get_model_source(model_args).load_model(dtype=torch.float32).to(PartialState().device).eval()
    return TorchSampler(
        model,
        build_stop_criteria(model, tokenizer, stop),
        int(min(get_model_source(model_args).context_length, sys.maxsize)),
        model_args,
    )


def generate_reply(sampler: TorchSampler, ids: list[int], temperature: float, tokenizer: Any) -> str:
    max_tokens = min(sampler.args.max_new_tokens, sampler.max_length - len(ids))
    [(reply_ids, _)] = sampler.generate([GenerationRequest(ids, random.getrandbits(62), max_tokens, temperature)])
    finish_reason = sampler.stops.get_finish_reason(reply_ids)
    if finish_reason is None:
        log_message(f"note: the next reply is truncated at {max_tokens:,} tokens")
    return decode_completion(tokenizer, reply_ids[:-1] if finish_reason == "token" else reply_ids)


def iterate_input_lines() -> Iterator[str]:
    """Yield the lines of stdin until EOF. A byte that is invalid in the terminal's encoding becomes `?`."""
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "").encode(errors="replace").decode().strip()
        except EOFError:
            return


def run_chat(
    run: Path,
    /,
    before: bool = False,
    temperature: float = 0.0,
    max_new_tokens: int = 512,
    trust_remote_code: bool = False,
) -> None:
    """Chat with a run's model. An empty line starts a new conversation, and Ctrl-D exits.

    Args:
        run: a run directory, or a model directory in it, such as RUN/best
        before: also print the initial model's reply to the same conversation
        temperature: 0 selects greedy decoding, as in evaluation
        max_new_tokens: longer replies are truncated
        trust_remote_code: allow the model repository's custom code to run
    """
    if not 0 <= temperature < math.inf or max_new_tokens < 1:
        raise InputError(
            "--temperature must be finite and at least 0, and --max-new-tokens at least 1, "
            f"but they are {temperature} and {max_new_tokens}."
        )
    model_directory = run / "model" if (run / "metrics.jsonl").exists() else run
    run_directory = model_directory.resolve().parent
    if not (model_directory / "config.json").exists() or not (run_directory / "metrics.jsonl").exists():
        raise InputError(f"{run} contains no saved model. Pass the directory that a finished run prints.")
    config = read_config(run_directory)
    if not (model_directory / "generation_config.json").exists():
        raise InputError(f"{model_directory} is a reward model, which generates no text. Use `plainrl score`.")
    model_paths = {"before": resolve_stored_path(config["args"]["model"], run_directory, config)} if before else {}
    model_paths["after"] = str(model_directory)

    prepare_libraries()
    model_args = {name: ModelArgs(path, trust_remote_code, max_new_tokens) for name, path in model_paths.items()}
    tokenizer = load_tokenizer(model_args["after"])
    samplers = {name: load_sampler(model_args[name], tokenizer, config["args"].get("stop", [])) for name in model_paths}
    settings = get_prompt_settings(str(model_directory))
    max_prompt_tokens = samplers["after"].max_length - 1
    messages: list[dict[str, str]] = []
    log_message("Type a message. An empty line starts a new conversation, and Ctrl-D exits.")
    for line in iterate_input_lines():
        if not line:
            messages = []
            continue
        conversation = [*messages, {"role": "user", "content": line}]
        [prompt] = make_prompts([{"prompt": conversation}], "chat", tokenizer, **settings, limit=max_prompt_tokens)
        if not prompt.ids:
            log_message(
                f"The conversation exceeds the model's limit of {max_prompt_tokens:,} tokens. "
                "Shorten the message, or enter an empty line to start a new conversation."
            )
            continue
        for name, sampler in samplers.items():
            reply = generate_reply(sampler, prompt.ids, temperature, tokenizer)
            print_text(f"{name}:\n{indent_text(reply, '    ')}" if before else reply)
        messages = [*conversation, {"role": "assistant", "content": reply}]  # the last reply is the trained model's


def main(argv: list[str]) -> None:
    try:
        tyro.cli(run_chat, args=argv, prog="plainrl chat")
    except KeyboardInterrupt:
        print()
