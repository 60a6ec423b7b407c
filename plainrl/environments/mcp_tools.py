"""The tools of an MCP server, over Streamable HTTP. Each episode has its own client session."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, ConnectionClosedError, MCPError, types
from mcp.client.oauth import BearerAuth

from plainrl.environments.tools import Tool, ToolConnectionError, ToolError

API_KEY_ENV_VAR = "MCP_API_KEY"


@contextmanager
def connect_to_server(url: str) -> Iterator[list[Tool]]:
    api_key = os.environ.get(API_KEY_ENV_VAR)
    client = Client(url, auth=BearerAuth(api_key) if api_key else None, keep_open_on_network_error=True)
    # The portal's thread keeps the session's event loop running while the model samples.
    with start_blocking_portal() as portal, ExitStack() as stack:
        try:
            session = portal.wrap_async_context_manager(client)
            session.__enter__()
            stack.callback(session.__exit__, None, None, None)  # it would wrap an exception in an ExceptionGroup
            definitions = portal.call(list_tools, client)
        except Exception as error:
            address = urlsplit(url).netloc.rpartition("@")[2]  # the rest of `url` may hold a secret
            hint = f"Check that it is running, and that the URL has its path, such as /mcp, and {API_KEY_ENV_VAR}"
            reason = f"connecting to the MCP server at {address} failed ({describe_error(error)})"
            raise ToolConnectionError(f"{reason}. {hint}") from None
        if not definitions:
            raise ToolConnectionError("the MCP server lists no tools")
        yield [Tool(create_schema(tool), partial(call_tool, portal, client, tool.name)) for tool in definitions]


async def list_tools(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def create_schema(tool: types.Tool) -> dict[str, Any]:
    # Chat templates read `properties` and `description`.
    parameters: dict[str, Any] = {"properties": {}} | tool.input_schema
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def call_tool(portal: BlockingPortal, client: Client, name: str, /, **arguments: Any) -> str:
    try:
        result = portal.call(client.call_tool, name, arguments)
    except Exception as error:
        if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
            raise ToolError(error.message) from None
        raise ToolConnectionError(f"the MCP server did not answer a call of {name} ({describe_error(error)})") from None
    text = "\n".join(map(get_block_text, result.content))
    if not text and result.structured_content is not None:
        text = json.dumps(result.structured_content, ensure_ascii=False)
    if result.is_error:
        raise ToolError(text)
    return text


def get_block_text(block: types.ContentBlock) -> str:
    content = block.resource if isinstance(block, types.EmbeddedResource) else block
    return (
        str(block.uri) if isinstance(block, types.ResourceLink) else getattr(content, "text", f"[{block.type} omitted]")
    )


def describe_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}"
