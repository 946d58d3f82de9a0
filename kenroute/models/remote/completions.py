"""A tier behind any OpenAI-compatible URL."""

import asyncio
import json
import os
import queue
import random
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception

from kenroute.errors import DeadlineError, InputError, KenrouteError, TierError, TooLong, Unsupported
from kenroute.models.backend import Generation, Prompt
from kenroute.models.remote.failures import CoolDown, TimedOut, Unreachable, complaint, kind_of, scrub, status_error
from kenroute.models.remote.reply import Reply
from kenroute.models.remote.spec import RemoteSpec
from kenroute.models.remote.sse import events
from kenroute.models.remote.tokens import estimate_input, worst_case
from kenroute.models.remote.waiting import END, each_row, holding, network_loop, receive
from kenroute.records import Usage

MAX_REPLY_BYTES = 64 * 2**20
LONGEST_WAIT = 30  # seconds; rather than wait out a longer Retry-After, the request takes its next route


@dataclass
class _Attempt:
    reply: Reply
    free: bool = False  # known not to be billed
    heard: bool = False  # the server sent its headers
    started: float = field(default_factory=time.monotonic)


class RemoteBackend:
    """Each row waits, retries and parses on its own thread; only the sockets live on the shared event loop."""

    def __init__(self, spec: RemoteSpec) -> None:
        self.spec, self.name = spec, spec.name
        parts = urlsplit(spec.url)
        path = parts.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._url = parts._replace(path=path, fragment="").geturl()
        self._label = f"{spec.name} at {parts.netloc}"
        self._loopback = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._slots = threading.Semaphore(spec.concurrency)
        self._cool_down = CoolDown(self._label, spec.cooldown_seconds)
        self._lock = threading.Lock()
        self._clients: dict[int, httpx.AsyncClient] = {}  # by process: a fork must not share connections

    def refusal(self, prompt: Prompt) -> Unsupported | None:
        spec, messages = self.spec, prompt.messages
        if not spec.tools and (prompt.settings.tools or any(m.tool_calls or m.role == "tool" for m in messages)):
            return Unsupported(f"{self.name} takes no tools (tools: false)")
        if not spec.images and any(message.media for message in messages):
            return Unsupported(f"{self.name} takes text only (images: false)")
        if spec.context_tokens:
            needed = estimate_input(prompt) + (prompt.settings.max_tokens or 0)
            if needed > spec.context_tokens:
                return TooLong(
                    f"the prompt and max_tokens come to about {needed:,} tokens, and {self.name} takes "
                    f"{spec.context_tokens:,}; shorten it or add a tier with a larger context"
                )
        return None

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation | KenrouteError]:
        return each_row(self._answer, prompts, self.spec.concurrency)

    def load(self) -> None:
        """Check that the key is set. Nothing is sent."""
        self._key()
        self._client()

    def close(self) -> None:
        with self._lock:
            client = self._clients.pop(os.getpid(), None)
        if client:
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(client.aclose(), network_loop()).result(5)

    def _client(self) -> httpx.AsyncClient:
        with self._lock:
            if os.getpid() not in self._clients:
                limits = httpx.Limits(max_connections=None, max_keepalive_connections=self.spec.concurrency)
                try:
                    # Proxy variables are ignored on loopback, where they would hand the key to another machine.
                    client = httpx.AsyncClient(timeout=None, limits=limits, trust_env=not self._loopback)
                except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
                    problem = f"cannot set up a connection to {self._label} ({type(error).__name__})"
                    raise TierError(f"{problem}; check the proxy and SSL_CERT_* variables") from None
                self._clients[os.getpid()] = client
            return self._clients[os.getpid()]

    def _key(self) -> str | None:
        if (variable := self.spec.api_key_env) is None:
            return None
        key = os.environ.get(variable, "").strip()
        if not key:
            raise TierError(f"{self._label} needs a key; set the environment variable {variable}")
        if not (key.isascii() and key.isprintable()):
            raise TierError(f"{variable} holds a line break or a character that is not ASCII; set it to the key alone")
        return key

    def _body(self, prompt: Prompt) -> bytes:
        given = {name: value for name, value in vars(prompt.settings).items() if value not in (None, ())}
        if "max_tokens" in given:
            given[self.spec.max_tokens_field] = given.pop("max_tokens")
        if prompt.capture.logprobs:
            given["logprobs"] = True
        if prompt.on_text:
            given |= {"stream": True, "stream_options": {"include_usage": True}}
        if not prompt.settings.tools:  # servers refuse these two on their own
            given.pop("tool_choice", None)
            given.pop("parallel_tool_calls", None)
        body = {"model": self.name, "messages": [message.to_openai() for message in prompt.messages]}
        body |= self.spec.extra_body | {name: value for name, value in given.items() if name not in self.spec.omit}
        try:
            return json.dumps(body, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"the request is not valid JSON ({error}); check its tools and content parts") from None

    def _answer(self, prompt: Prompt) -> Generation:
        if refusal := self.refusal(prompt):
            raise refusal
        call, key, body = prompt.call, self._key(), self._body(prompt)
        attempts: list[_Attempt] = []
        allowed = call.remaining()

        def attempt() -> Generation:
            with holding(self._slots, call):
                if not attempts:
                    self._cool_down.check()  # again: the tier may have died while this row queued
                attempts.append(_Attempt(Reply(prompt, self.name)))
                return self._billed(attempts[-1], body, key)

        def worth_retrying(error: BaseException) -> bool:
            return isinstance(error, TierError) and error.retryable and bool(attempts)

        def hopeless(state: RetryCallState) -> bool:
            too_late = state.upcoming_sleep > min(LONGEST_WAIT, call.remaining())
            return too_late or attempts[-1].reply.released or state.attempt_number > self.spec.retries

        def sleep(seconds: float) -> None:
            call.cancel.wait(seconds)

        self._cool_down.check()
        retrying = Retrying(sleep, hopeless, _pause, retry_if_exception(worth_retrying), reraise=True)
        try:
            generation = retrying(attempt)
        except TierError as error:
            if worth_retrying(error):
                self._cool_down.failed(str(error), error.retry_after or 0)
            raise
        except DeadlineError:
            # Silence through most of a request's time is a stall, even though the tier's own timeout is longer.
            if attempts and not attempts[-1].heard and time.monotonic() - attempts[0].started > allowed / 2:
                self._cool_down.failed("no reply before the request's deadline")
            raise
        self._cool_down.succeeded()
        return generation

    def _billed(self, attempt: _Attempt, body: bytes, key: str | None) -> Generation:
        reply, client = attempt.reply, self._client()
        used = worst_case(reply.prompt)
        reply.prompt.reserve(used)
        try:
            self._exchange(client, attempt, body, key)
            used = reply.usage or used
            generation = reply.generation()
            used = generation.usage
            return generation
        finally:
            reply.prompt.settle(Usage() if attempt.free else used)

    def _exchange(self, client: httpx.AsyncClient, attempt: _Attempt, body: bytes, key: str | None) -> None:
        headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        transfer = asyncio.run_coroutine_threadsafe(self._transfer(client, headers, body, inbox), network_loop())
        try:
            items = receive(inbox, attempt.reply.prompt.call, self.spec.timeout_seconds)
            self._read(attempt, next(items), items, key)
            wait([transfer], timeout=0.05)  # a body that is read to its end leaves the connection fit for reuse
            return
        except TimeoutError:
            kind: type[TierError] = TimedOut
            problem = f"gave no whole answer in {self.spec.timeout_seconds:g} s; try later or raise timeout_seconds"
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            kind, cause = Unreachable, scrub(str(error), key) or type(error).__name__
            if isinstance(error, httpx.ConnectError | httpx.ProxyError | httpx.InvalidURL):
                attempt.free = True
                problem = f"cannot be reached ({cause}); check the url and that the server is running"
            else:
                problem = f"dropped the connection before its answer was whole ({cause}); try again"
        finally:
            transfer.cancel()  # closes the socket, which is what tells a server to stop generating
        if not attempt.reply.finish:  # past the finish reason, only the usage can be missing
            # Raised out here so that it keeps no link to httpx's error, which holds the request and its key.
            raise kind(f"{self._label} {problem}", retryable=True)

    async def _transfer(
        self, client: httpx.AsyncClient, headers: dict[str, str], body: bytes, inbox: "queue.SimpleQueue[Any]"
    ) -> None:
        """Put the status and headers, then the body's pieces, then END."""
        try:
            async with client.stream("POST", self._url, headers=headers, content=body) as response:
                inbox.put((response.status_code, response.headers))
                size = 0
                async for piece in response.aiter_bytes():
                    if (size := size + len(piece)) > MAX_REPLY_BYTES:
                        raise TierError(f"{self._label} sent over {MAX_REPLY_BYTES:,} bytes; check the url")
                    inbox.put(piece)
            inbox.put(END)
        except (KenrouteError, httpx.HTTPError, httpx.InvalidURL) as error:
            inbox.put(error)
        except Exception as error:  # TLS and socket errors that httpx lets through
            inbox.put(OSError(f"{type(error).__name__}: {error}"))

    def _read(
        self, attempt: _Attempt, head: tuple[int, httpx.Headers], pieces: Iterator[bytes], key: str | None
    ) -> None:
        (status, headers), reply = head, attempt.reply
        attempt.heard = True
        if status >= 300:
            attempt.free = kind_of(status) is not TimedOut
            raise status_error(self._label, status, headers, b"".join(pieces), key)
        kind = headers.get("content-type", "")
        if "event-stream" not in kind and ("json" in kind or not reply.prompt.on_text):
            self._add(reply, b"".join(pieces), key, whole=True)
            return
        for event in events(pieces):
            if event.strip() == b"[DONE]":
                break
            if event.strip():
                self._add(reply, event, key, whole=False)
        if not reply.finish:
            raise TierError(f"{self._label} ended its stream before the answer was whole; try again", retryable=True)

    def _add(self, reply: Reply, data: bytes, key: str | None, *, whole: bool) -> None:
        try:
            body = json.loads(data)
            if body.get("error") or body.get("object") == "error":
                problem = f"reported an error ({scrub(complaint(body), key)}); try later"
            elif whole and not isinstance(body["choices"][0]["message"], dict):
                raise TypeError
            else:
                return reply.add(body)
        except KenrouteError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            quotation = scrub(data[:2000].decode(errors="replace"), key)
            problem = f"sent something that is not a chat completion ({quotation}); check the url or try again"
        raise TierError(f"{self._label} {problem}", retryable=True)


def _pause(state: RetryCallState) -> float:
    """What the server asked for, or else exponential back-off with jitter."""
    asked = getattr(state.outcome and state.outcome.exception(), "retry_after", None)
    return min(0.25 * 2 ** (state.attempt_number - 1), 8) * random.uniform(0.5, 1) if asked is None else asked
