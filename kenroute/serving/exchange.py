"""One query over HTTP, from reading its body to the last byte of the reply, in any wire format."""

import asyncio
import math
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from kenroute.concurrency import in_thread
from kenroute.errors import Cancelled, KenrouteError
from kenroute.messages.bodies import count_values, encoded
from kenroute.messages.native import Piece
from kenroute.router.events import Events
from kenroute.serving.apis.wire import Wire
from kenroute.serving.failures import HttpError
from kenroute.serving.service import Service

_CLIENT_LEFT = 499  # never sent; the metrics count it under nginx's number
# A body within both of these is read in less time than it may wait for a thread's turn.
_QUICK_BYTES = 2**20
_QUICK_VALUES = 10_000
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the events back
}
_LOOK_SECONDS = 0.5  # between looks at a reply that is not being read


@dataclass(frozen=True)
class Endpoint:
    """Plain ASGI, because a framework's handler learns that its client has left only when it next writes."""

    service: Service
    api: type[Wire]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self.service, self.api, Request(scope, receive), send).run()


async def read_body(request: Request, limit: int, seconds: float, other_fix: str = "") -> bytes:
    def check(size: int) -> None:
        if size > limit:
            raise HttpError(413, "request_too_large", f"the body is over {limit:,} bytes; shorten it{other_fix}")

    pieces, size = [], 0
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        check(int(declared))
    if request.headers.get("content-encoding", "identity").lower() not in ("", "identity"):
        raise HttpError(415, "unsupported_encoding", "the body is compressed; send it without Content-Encoding")
    try:
        async with asyncio.timeout(seconds):
            async for piece in request.stream():
                pieces.append(piece)
                check(size := size + len(piece))
    except TimeoutError:
        raise HttpError(408, "timeout", f"the body took over {seconds:g} s to arrive", retryable=True) from None
    return b"".join(pieces)


class _Exchange:
    def __init__(self, service: Service, api: type[Wire], request: Request, send: Send) -> None:
        self._service, self._api, self._request, self._transmit = service, api, request, send
        self._id = ""  # until the router gives one
        self._events: Events | None = None
        self._writing = asyncio.Lock()
        self._has_begun = self._client_left = self._is_stopped = False
        self._written_at = time.monotonic()
        self._seconds = service.router.policy.limits.deadline_seconds or math.inf
        self._deadline = math.inf  # until the router has the query
        self._sending_since: float | None = None

    async def run(self) -> None:
        status = _CLIENT_LEFT
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as patience:
                    self._look_later(patience)
                    status = await self._serve()
        finally:
            self._timer.cancel()
            self._service.metrics.responded(self._api.name, status)

    def _look_later(self, patience: asyncio.Timeout) -> None:
        """Gives up on a client that does not read, at the deadline or after as long as an upload may take."""
        now = time.monotonic()
        blocked = now - self._sending_since if self._sending_since else 0
        if blocked > self._service.settings.upload_seconds or (blocked and now > self._deadline):
            patience.reschedule(0)
        else:
            self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look_later, patience)

    async def _send(self, message: Message) -> None:
        self._sending_since = time.monotonic()
        try:
            await self._transmit(message)
        finally:
            self._sending_since = None

    async def _serve(self) -> int:
        """Gives the status, which for a stream that failed is the one that it would have had."""
        try:
            self._service.authorize(self._request.headers)
            with self._service.admitted(self._stop):
                settings = self._service.settings
                seconds = min(settings.upload_seconds, max(self._seconds, 1))
                body = await read_body(self._request, settings.max_body_bytes, seconds, ", or raise --max-body-bytes")
                wire = await self._read(body)
                del body
                await self._answer(wire)
            return 200
        except Exception as cause:
            if self._client_left or isinstance(cause, ClientDisconnect):
                return _CLIENT_LEFT
            self._id = self._id or uuid.uuid4().hex
            error = HttpError.of(cause, self._id)
            if self._has_begun:
                await self._write(wire, wire.failed(error), last=True)
            else:
                await self._respond(self._api.error_body(error), error.status, error.headers())
            return error.status

    async def _read(self, body: bytes) -> Wire:
        """A request that holds or names many bytes is read on a thread, so that the others do not wait."""
        client = self._request.client
        opened = partial(self._api, body, self._service.stored, client.host if client else "", self._request.headers)
        if len(body) > _QUICK_BYTES:
            return await in_thread(lambda: opened().read())
        wire = opened()
        is_few = len(body) < 2 * _QUICK_VALUES or count_values(wire.body.given) <= _QUICK_VALUES
        return wire.read() if is_few and wire.named_bytes() <= 2 * _QUICK_VALUES else await in_thread(wire.read)

    async def _answer(self, wire: Wire) -> None:
        if self._is_stopped:
            raise Cancelled("the server is stopping")
        if reply := wire.at_once():
            return await self._respond(reply, 200, {})
        events = self._events = self._service.router.events(
            wire.query, stream=wire.stream, decide_only=wire.decide_only, route=self._service.route_named(wire.model)
        )
        self._id = wire.request_id = events.request_id
        self._deadline = time.monotonic() + self._seconds
        helpers = [asyncio.create_task(self._watch_client())]
        if wire.stream:
            helpers.append(asyncio.create_task(self._keep_alive(wire)))
        rest = ""  # text that comes with the result, and so can still be written as a refusal
        frames: list[bytes] = []  # events that are there at once go in one write
        try:
            async for event in events:
                if isinstance(event, Piece):
                    frames += wire.piece(event)
                elif isinstance(event, str) and events.is_answered:
                    rest += event
                elif isinstance(event, str):
                    frames += wire.text(event)
                    wire.has_text = True
                if frames and not events.has_more and not events.is_answered:
                    await self._write(wire, frames)
                    frames = []
        except KenrouteError:
            if frames:
                await self._write(wire, frames)
            raise
        finally:
            for helper in helpers:
                helper.cancel()
        result: Any = events.result  # a Decision for the wire that asked for one
        if wire.stream:
            await self._write(wire, chain(frames, wire.closing(result, rest)), last=True)
        else:
            cost = {"x-litellm-response-cost": str(result.cost.total)} if result.cost.unit == "usd" else {}
            reply = wire.whole(result)
            if wire.sharing:
                await asyncio.to_thread(wire.sharing)
            await self._respond(reply, 200, cost)

    def _stop(self) -> None:
        self._is_stopped = True
        if self._events:
            self._events.close()

    async def _watch_client(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._stop()

    async def _keep_alive(self, wire: Wire) -> None:
        while True:
            left = self._written_at + self._service.settings.keep_alive_seconds - time.monotonic()
            if left > 0:
                await asyncio.sleep(left)
            else:
                await self._write(wire, wire.keep_alive())

    async def _respond(self, body: object, status: int, headers: dict[str, str]) -> None:
        data = encoded(body)
        await self._begin(status, headers | {"content-type": "application/json", "content-length": str(len(data))})
        await self._send({"type": "http.response.body", "body": data})

    async def _write(self, wire: Wire, frames: Iterable[bytes], *, last: bool = False) -> None:
        """The headers wait for the first text or keep-alive, so that an early failure still gets its own status."""
        self._written_at = time.monotonic()
        async with self._writing:
            data = b"".join(frames if self._has_begun else chain(wire.opening(), frames))
            if last and wire.sharing:
                await asyncio.to_thread(wire.sharing)
            if not self._has_begun:
                await self._begin(200, _STREAM_HEADERS)
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _begin(self, status: int, headers: dict[str, str]) -> None:
        self._has_begun = True
        headers = headers | {"x-request-id": self._id, self._api.id_header: self._id}
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})
