"""An OpenAI-compatible HTTP server for one episode. It listens on the loopback only, with a random port and key."""

import asyncio
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Self

from aiohttp import web

from plainrl.environments.chat_completions import (
    MODEL_NAME,
    RequestError,
    format_completion,
    format_event_stream,
    parse_request,
)
from plainrl.environments.protocol import ChatReply, ChatRequest

MAX_BODY_BYTES = 2**24
SHUTDOWN_TIMEOUT = 0.1  # in seconds, for responses that are still being written
MODEL_LIST = {"object": "list", "data": [{"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "plainrl"}]}


class Endpoint:
    """A context manager that serves in a thread. `submit` is called in that thread, and must not block."""

    def __init__(self, submit: Callable[[ChatRequest], Future[ChatReply]]) -> None:
        self.submit = submit
        self.api_key = secrets.token_hex(16)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.base_url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/v1"
        self.undelivered_replies: dict[bytes, Future[ChatReply]] = {}  # by the body of a disconnected request
        self.stop_signal: Future[None] = Future()
        self.thread = Thread(target=lambda: asyncio.run(self.serve_requests()), daemon=True)

    def __enter__(self) -> Self:
        self.thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_signal.set_result(None)
        self.thread.join()

    async def serve_requests(self) -> None:
        server = web.Server(self.handle_request, handler_cancellation=True, access_log=None)
        listener = await asyncio.get_running_loop().create_server(server, sock=self.listener)
        await asyncio.wrap_future(self.stop_signal)
        listener.close()
        server.pre_shutdown()
        await server.shutdown(SHUTDOWN_TIMEOUT)

    async def handle_request(self, request: web.BaseRequest) -> web.Response:
        try:
            authorization = request.headers.get("Authorization", "").encode(errors="replace")
            if not secrets.compare_digest(authorization, f"Bearer {self.api_key}".encode()):
                raise RequestError("Use the api_key that this episode received.", code="invalid_api_key", status=401)
            if (request.method, request.path) == ("GET", "/v1/models"):
                return web.json_response(MODEL_LIST)
            if (request.method, request.path) != ("POST", "/v1/chat/completions"):
                raise RequestError(f"{request.method} {request.path} is not supported. Use POST /v1/chat/completions.")
            return await self.complete_chat(await request.clone(client_max_size=MAX_BODY_BYTES).read())
        except RequestError as error:
            return web.json_response(error.body, status=error.status)

    async def complete_chat(self, data: bytes) -> web.Response:
        chat_request, body = parse_request(data)
        # A client retries after its own timeout. A second sample would train on a reply that it never received.
        future = self.undelivered_replies.pop(data, None) or self.submit(chat_request)
        try:
            reply = await asyncio.shield(asyncio.wrap_future(future))
        except asyncio.CancelledError:
            self.undelivered_replies[data] = future
            raise
        if body.stream:
            return web.Response(text=format_event_stream(reply, body), content_type="text/event-stream")
        return web.json_response(format_completion(reply, body))
