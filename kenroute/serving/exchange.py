"""One query over HTTP, from reading its body to the last byte of the reply."""

import asyncio
import contextlib
from collections import deque
from concurrent.futures import Future

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kenroute.calls import Call
from kenroute.errors import Cancelled
from kenroute.records import Decision, Result
from kenroute.serving.apis import chat
from kenroute.serving.failures import Refusal
from kenroute.serving.service import Service

_CLIENT_LEFT = 499  # never sent; the metrics count it under nginx's number


class QueryEndpoint:
    """Plain ASGI, because a framework's handler learns that its client has left only when it next writes."""

    def __init__(self, service: Service, *, decide_only: bool) -> None:
        self._service, self._decide_only = service, decide_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT
        try:
            status = await _Exchange(self._service, Request(scope, receive), send).run(self._decide_only)
        finally:
            self._service.metrics.responded("decide" if self._decide_only else "chat", status)


class _Exchange:
    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service, self._request, self._send = service, request, send
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._pieces: deque[str] = deque()
        self._call = Call()
        self._streaming = self._left = False

    async def run(self, decide_only: bool) -> int:
        """Gives the status, which for a stream that failed is the one that it would have had."""
        try:
            self._service.authorize(self._request.headers)
            with self._service.taking(self._call, self._news.set):
                await self._answer(chat.parse_request(await self._body()), decide_only)
            return 200
        except ClientDisconnect:
            return _CLIENT_LEFT
        except Exception as error:
            refusal = Refusal.of(error, self._call.id)
            if self._streaming:
                await self._write(chat.event(refusal.body()), last=True)
            else:
                await self._respond(refusal.response(self._call.id))
            return refusal.status

    async def _body(self) -> bytearray:
        settings, body = self._service.settings, bytearray()
        message = f"the body is over {settings.max_body_bytes:,} bytes; shorten it, or raise --max-body-bytes"
        declared = self._request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > settings.max_body_bytes:
            raise Refusal(413, "request_too_large", message)
        try:
            async with asyncio.timeout(settings.upload_seconds):
                async for piece in self._request.stream():
                    body += piece
                    if len(body) > settings.max_body_bytes:
                        raise Refusal(413, "request_too_large", message)
        except TimeoutError:
            raise Refusal(408, "timeout", f"the body took over {settings.upload_seconds:g} s to arrive", True) from None
        return body

    async def _answer(self, asked: chat.ChatRequest, decide_only: bool) -> None:
        stream = asked.stream and not decide_only
        call = Call(self._call.id, cancel=self._call.cancel, on_text=self._arrived if stream else None)
        work = self._service.start(asked.query, call, decide_only=decide_only)
        work.add_done_callback(lambda _: self._notify())
        watcher = asyncio.create_task(self._watch_client())
        try:
            if stream:
                await self._stream(work, chat.Chunks(call.id, asked.include_usage))
                return
            while not work.done():
                await self._wait(work, None)
            outcome = work.result()
            body = chat.completion(outcome) if isinstance(outcome, Result) else outcome.to_dict()
            await self._respond(Response(chat.encoded(body), 200, {"x-request-id": call.id}, "application/json"))
        finally:
            watcher.cancel()

    async def _stream(self, work: "Future[Decision]", chunks: chat.Chunks) -> None:
        """The headers wait for the first text or keep-alive, so that an early failure still gets its own status."""
        while True:
            quiet = not await self._wait(work, self._service.settings.keep_alive_seconds)
            done = work.done()  # before taking the pieces, so that none is left behind
            out = b"".join(chunks.text(self._pieces.popleft()) for _ in range(len(self._pieces)))
            if done and work.exception() is None:
                result = work.result()
                assert isinstance(result, Result)
                out += chunks.closing(result)
            if out or quiet:
                if not self._streaming:
                    await self._begin()
                    await self._write(chunks.opening())
                await self._write(out or chat.KEEP_ALIVE, last=done and work.exception() is None)
            if done:
                work.result()
                return

    async def _wait(self, work: "Future[Decision]", seconds: float | None) -> bool:
        """Whether anything happened in time. Raises if the answer is no longer wanted."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._news.wait()
        happened = self._news.is_set()
        self._news.clear()
        if self._left:
            raise ClientDisconnect
        if self._call.cancel.is_set() and not work.done():
            raise Cancelled("the server is stopping")
        return happened

    async def _watch_client(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._call.cancel.set()
        self._news.set()

    def _arrived(self, text: str) -> None:
        self._pieces.append(text)
        self._notify()

    def _notify(self) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self._news.set)

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def _begin(self) -> None:
        self._streaming = True
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
            (b"x-request-id", self._call.id.encode()),
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
