"""Tokenize the replies of a supervised example, as the model would generate them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from plainrl.data.chat_format import decode_exactly, get_bos_ids, get_end_of_turn_token, parse_tools, render_prompt
from plainrl.data.conversation import Renderer, remove_stop_token
from plainrl.data.messages import STANDARD_ROLES, is_templated, to_messages
from plainrl.data.prompt import Prompt
from plainrl.data.rows import Row
from plainrl.errors import InputError

Reply = str | list[Row]


@dataclass
class TokenizedReply:
    """A segment: consecutive model calls, each of whose prompts extends the text of the previous call."""

    prompt: Prompt
    ids: list[int] = field(default_factory=list)
    masked_indices: list[int] = field(default_factory=list)  # the indices in `ids` of the tokens without a loss

    def append_masked_tokens(self, ids: list[int]) -> None:
        self.masked_indices += range(len(self.ids), len(self.ids) + len(ids))
        self.ids += ids


def load_stop_tokens(model: str, tokenizer: Any, chat_template_kwargs: str) -> list[str]:
    """The end-of-turn marker, followed by the other tokens at which `model` stops generating."""
    from transformers import GenerationConfig

    try:
        eos_ids = GenerationConfig.from_pretrained(model).eos_token_id
    except OSError:  # the file is optional
        eos_ids = None
    end_id, end_text = get_end_of_turn_token(tokenizer, chat_template_kwargs)
    ids = [end_id, tokenizer.eos_token_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])]
    tokens = [end_text, *(decode_exactly(tokenizer, [i]) for i in ids if i is not None)]
    return list(dict.fromkeys(token for token in tokens if token.strip()))


def validate_roles_and_weights(messages: list[Row], template: str) -> None:
    for message in messages:
        role, weight = message["role"], message.get("weight", 1)
        if role not in STANDARD_ROLES and f"'{role}'" not in template and f'"{role}"' not in template:
            raise InputError(f"the role {role!r} is unknown; rename it to one of {', '.join(STANDARD_ROLES)}")
        if role == "assistant" and weight not in (0, 1):
            raise InputError(f"a message's `weight` is {weight!r:.40}; make it 0 for no loss, or 1")


class ReplyEncoder:
    """Render each assistant message as one model call, and merge the calls into segments."""

    def __init__(self, renderer: Renderer, system_prompt: str | None, stop_tokens: list[str], max_tokens: int) -> None:
        self.renderer = renderer
        self.tokenizer = renderer.tokenizer
        self.system_prompt = system_prompt
        self.stop_tokens = stop_tokens
        self.max_tokens = max_tokens
        self.bos_ids = get_bos_ids(self.tokenizer)

    def encode_prompt(self, text: str) -> Prompt:
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return Prompt(ids if ids[:1] == self.bos_ids else self.bos_ids + ids, {}, "")

    def encode_continuation(self, context: str, text: str) -> list[int]:
        """Tokenize `text` as a continuation of `context`. In isolation, the tokenizer might prepend a space."""
        texts = [context[-40:], context[-40:] + text, text]
        context_ids, joined_ids, text_ids = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return joined_ids[len(context_ids) :] if joined_ids[: len(context_ids)] == context_ids else text_ids

    def split_stop_token(self, text: str) -> tuple[str, str]:
        """`text` without its final stop token, and that token or else the default one."""
        content = remove_stop_token(text, self.stop_tokens)
        return content, text[len(content) :].rstrip() or self.stop_tokens[0]

    def encode_document(self, text: str) -> TokenizedReply:
        """Every token but the first has a loss."""
        content, stop_token = self.split_stop_token(text)
        ids = self.encode_prompt(content).ids + self.encode_continuation(content, stop_token)
        return TokenizedReply(Prompt(ids[:1], {}, ""), ids[1:])

    def render_calls(self, row: Row, reply: Reply) -> Iterator[tuple[str, str]]:
        """Yield the prompt and the completion of each assistant message in `reply` that has a loss."""
        history = to_messages(row["prompt"], self.system_prompt)
        messages = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
        validate_roles_and_weights(history + messages, self.renderer.template)
        is_continuation = is_templated(row["prompt"]) or history[-1]["role"] == "assistant"
        if is_continuation or (isinstance(reply, str) and not self.renderer.template):
            if any(message["role"] != "assistant" or message.get("tool_calls") for message in messages):
                raise InputError("only one text reply can continue a templated prompt; pass the prompt as messages")
            tags = self.renderer.reasoning_tags
            text = "\n\n".join(
                (m["reasoning_content"].join(tags) if m.get("reasoning_content") else "") + m["content"]
                for m in messages
            )
            yield render_prompt(self.renderer, row, self.system_prompt), "".join(self.split_stop_token(text))
            return
        for message in messages:
            has_body = message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"}
            if message["role"] == "assistant" and message.get("weight", 1) and has_body:
                yield self.renderer.render_completion(history, message, parse_tools(row), self.stop_tokens)
            history = [*history, message]

    def encode_reply(self, row: Row, reply: Reply) -> list[TokenizedReply]:
        """The segments of `reply`. A call starts a new one if the template has rewritten the text before it."""
        segments: list[TokenizedReply] = []
        text = ""  # of the last segment
        for prompt, completion in self.render_calls(row, reply):
            if segments and prompt.startswith(text):
                segments[-1].append_masked_tokens(self.encode_continuation(text, prompt[len(text) :]))
            else:
                segments.append(TokenizedReply(self.encode_prompt(prompt)))
            segments[-1].ids += self.encode_continuation(prompt, completion)
            text = prompt + completion
            if len(segments[-1].prompt.ids) + len(segments[-1].ids) > self.max_tokens:
                break  # the example will be dropped
        return segments

    def encode_pair(self, row: Row, replies: list[Reply]) -> list[TokenizedReply]:
        """One segment for each reply, or none. If either reply needs several, both train on their last call."""
        if any(isinstance(reply, list) and reply and reply[0]["role"] != "assistant" for reply in replies):
            return []  # the replies answer different questions
        segments = [self.encode_reply(row, reply) for reply in replies]
        if not all(segments):
            return []
        if all(len(reply_segments) == 1 for reply_segments in segments):
            return [reply_segments[0] for reply_segments in segments]
        last_calls = [list(self.render_calls(row, reply))[-1] for reply in replies]
        return [
            TokenizedReply(self.encode_prompt(prompt), self.encode_continuation(prompt, completion))
            for prompt, completion in last_calls
        ]
