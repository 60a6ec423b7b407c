"""Call a model on an OpenAI-compatible server, as a judge, a tool or a user. A failed request raises InputError."""

import asyncio
import os
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

from plainrl.data.rows import Row, try_parse_json
from plainrl.errors import InputError

TIMEOUT_SECONDS = 120.0  # for one request, including its retries and their delays
RETRIES = 5  # by the openai client, after a lost connection or status 408, 409, 429 or 5xx
PARALLEL_REQUESTS = 16
COMPLETE_FINISH_REASONS = ("stop", "stop_sequence", "eos", "eos_token", "end_turn")


class Reply(NamedTuple):
    text: str
    finish_reason: str  # "stop" if the server reports none
    token_count: int | None = None  # of the reply, if the server reports it

    @property
    def is_complete(self) -> bool:
        return self.finish_reason.lower() in COMPLETE_FINISH_REASONS


class ChatClient:
    """Reads the environment variables PREFIX_URL, PREFIX_MODEL, PREFIX_API_KEY and PREFIX_OPTIONS.

    The constructor checks them against the server's list of models, so create the client once, not in each episode.
    """

    role = "chat client"  # in error messages
    setup_hint = ". For an environment, also list them in --environment-variables"
    default_options: ClassVar[Row] = {"temperature": 0}  # so that the episodes of a group face the same simulator

    def __init__(self, prefix: str = "CHAT") -> None:
        self.prefix = prefix
        self.url, self.model = os.environ.get(f"{prefix}_URL", ""), os.environ.get(f"{prefix}_MODEL", "")
        self.key = os.environ.get(f"{prefix}_API_KEY", "").strip() or "no-key"
        options = try_parse_json(os.environ.get(f"{prefix}_OPTIONS") or "{}")
        if not self.url or not self.model:
            hint = f"set {prefix}_URL (e.g. http://localhost:8000/v1) and {prefix}_MODEL{self.setup_hint}"
            raise InputError(f"the {self.role} needs a server: {hint}")
        if not isinstance(options, dict):
            raise InputError(f"""{prefix}_OPTIONS must be a JSON object, such as '{{"temperature": 0}}'""")
        self.options = self.default_options | options
        names = run_in_thread(self.list_models())
        # Some servers list `models/NAME` or `NAME:latest`, and also accept NAME.
        aliases = {
            alias for name in names for alias in (name, name.removeprefix("models/"), name.removesuffix(":latest"))
        }
        if names and self.model not in aliases:
            raise InputError(f"{prefix}_MODEL is {self.model!r}, but the server has only {', '.join(names[:20])}")

    def generate_reply(self, messages: list[Row]) -> tuple[str, int | None]:
        """The text of the reply to one conversation, and its token count, or None if the server reports none."""
        [reply] = self.request_replies([messages])
        return reply.text, reply.token_count

    def request_replies(self, conversations: list[list[Row]]) -> list[Reply]:
        """The reply to each conversation. The first failure cancels every other request."""
        return run_in_thread(self.gather_replies(conversations))

    def redact_key(self, text: str) -> str:
        """`text` as one line, without the API key."""
        return " ".join(text.replace(self.key, "KEY").split())

    @asynccontextmanager
    async def connect(self, retries: int) -> AsyncIterator[Any]:
        import openai  # imported lazily, since it takes a second

        # The client reads OpenAI's credentials and headers from these variables, and would send them to our URL.
        saved_env_vars = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
        try:
            client = openai.AsyncOpenAI(base_url=self.url, api_key=self.key, timeout=None, max_retries=retries)
        finally:
            os.environ.update(saved_env_vars)
        async with client:
            yield client

    async def list_models(self) -> list[str]:
        """The names of the server's models, or [] if it does not list them."""
        import openai

        server, key_name = f"the {self.role}'s server", f"{self.prefix}_API_KEY"
        try:
            async with self.connect(retries=1) as client, asyncio.timeout(TIMEOUT_SECONDS):
                listing = await client.get("/models", cast_to=str)
        except openai.AuthenticationError:
            raise InputError(f"{server} rejected the key with status 401; check {key_name}") from None
        except openai.APIStatusError:
            return []
        except Exception:  # the exception's message could contain the URL or the key
            raise InputError(f"{server} cannot be reached; check {self.prefix}_URL and {key_name}") from None
        match try_parse_json(listing):
            case {"data": [{"id": str()}, *_] as entries}:
                return [str(entry.get("id")) for entry in entries if isinstance(entry, dict)]
        return []

    async def gather_replies(self, conversations: list[list[Row]]) -> list[Reply]:
        semaphore = asyncio.Semaphore(PARALLEL_REQUESTS)

        async def request_reply(client: Any, messages: list[Row]) -> Reply:
            async with semaphore, asyncio.timeout(TIMEOUT_SECONDS):
                body = {"model": self.model, "messages": messages} | self.options
                return parse_reply(await client.post("/chat/completions", body=body, cast_to=str))

        try:
            async with self.connect(RETRIES) as client, asyncio.TaskGroup() as group:
                tasks = [group.create_task(request_reply(client, messages)) for messages in conversations]
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
            reason = f"failed: {self.redact_key(str(error))[:300]}"
            if isinstance(error, TimeoutError):
                reason = (
                    f"timed out after {TIMEOUT_SECONDS:g} s; check it, or set a token limit in {self.prefix}_OPTIONS"
                )
            host = urlsplit(self.url).netloc.rpartition("@")[2]
            raise InputError(f"a request to the {self.role}'s server at {host} {reason}") from None
        return [task.result() for task in tasks]


def parse_reply(body: str) -> Reply:
    response = try_parse_json(body)
    token_count = None
    match response:
        case {"usage": {"completion_tokens": int(count)}}:
            token_count = count
    match response:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            content = message.get("content") or ""
            if isinstance(content, list):
                content = "".join(part["text"] for part in content if part["type"] == "text")
            return Reply(str(content), str(choice.get("finish_reason") or "stop"), token_count)
    raise ValueError(f"the response is not a chat completion: {body}")


def run_in_thread[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Use a new event loop, since the caller may already run one. KeyboardInterrupt cancels the coroutine."""
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as executor:
        task = loop.create_task(coroutine)
        try:
            return executor.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
