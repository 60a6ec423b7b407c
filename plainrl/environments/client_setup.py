"""Prepare the host process for the agents' HTTP clients, once, before it forks the episodes."""

import asyncio
import os
import sys
from concurrent.futures import Future
from typing import Any

from plainrl.environments.endpoint import Endpoint
from plainrl.environments.protocol import ChatReply, ChatRequest

SAMPLE_CALL = {"id": "0", "type": "function", "function": {"name": "tool", "arguments": {}}}
SAMPLE_REPLY = ChatReply({"role": "assistant", "content": "", "tool_calls": [SAMPLE_CALL]}, "", "tool_calls")


def exclude_loopback_from_proxy() -> None:
    """With `http_proxy` set, a client would send the endpoint's requests and key to the proxy."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if hosts != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{hosts},127.0.0.1" if hosts else "127.0.0.1"


def warm_up_openai_client() -> None:
    """Send sample requests if the agent has imported `openai`, whose lazy imports and caches each fork would repeat.

    All threads have exited on return. macOS is excluded, since its TLS library is not fork-safe after first use.
    """
    if "openai" not in sys.modules or sys.platform != "linux":
        return
    from openai import AsyncOpenAI, OpenAI

    def submit_request(request: ChatRequest) -> Future[ChatReply]:
        future: Future[ChatReply] = Future()
        future.set_result(SAMPLE_REPLY)
        return future

    async def send_async_request() -> None:
        async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            await client.chat.completions.create(**fields)

    tools = [{"type": "function", "function": {"name": "tool"}}]
    fields: dict[str, Any] = {"model": "policy", "messages": [{"role": "user", "content": "?"}], "tools": tools}
    with Endpoint(submit_request) as endpoint, OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        fields["messages"].append(client.chat.completions.create(**fields).choices[0].message)
        asyncio.run(send_async_request())
