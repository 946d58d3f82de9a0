"""HTTP to one server: the key, the proxy, timeouts and server-sent events. It knows no wire format."""

import asyncio
import atexit
import io
import os
import re
import ssl
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import cache, cached_property
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import certifi

from kenroute.errors import RemoteError
from kenroute.models.remote.failures import TimedOut, Unreachable, scrub, status_error
from kenroute.models.remote.replies.reply import Reply
from kenroute.models.remote.spec import RemoteSpec

MAX_REPLY_BYTES = 64 * 2**20
_NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
)
_CONNECT_SECONDS = 10
_SHORT_ANSWER = 1024  # tokens


class Transport:
    def __init__(self, spec: RemoteSpec) -> None:
        self.spec, self._url = spec, urlsplit(spec.url)
        self.label = f"{spec.name} at {self._url.netloc}"

    def key(self) -> str | None:
        variable = self.spec.api_key_env
        if variable is None:
            return None
        key = os.environ.get(variable, "").strip()
        if not key:
            raise RemoteError(f"{self.label} needs a key; set the environment variable {variable}")
        if not (key.isascii() and key.isprintable()):
            raise RemoteError(f"{variable} holds a line break or a character that is not ASCII; give the key alone")
        return key

    @cached_property
    def options(self) -> dict:
        """What the environment says about proxies and certificates."""
        options: dict = {"allow_redirects": False}
        host = self._url.hostname or ""
        # On loopback, a proxy would hand the key to another machine.
        if host not in ("localhost", "127.0.0.1", "::1") and not proxy_bypass(host):
            proxies = getproxies()
            if proxy := proxies.get(self._url.scheme) or proxies.get("all"):
                options["proxy"] = proxy if "://" in proxy else f"http://{proxy}"
                if not options["proxy"].startswith("http"):
                    raise RemoteError(f"the proxy for {self.label} is not an HTTP proxy; check the *_PROXY variables")
        if self._url.scheme == "https":
            file, folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
            try:
                options["ssl"] = ssl.create_default_context(cafile=file or certifi.where(), capath=folder)
            except OSError as error:
                raise RemoteError(f"cannot read the certificates ({error}); check the SSL_CERT_* variables") from None
        return options

    async def post(
        self, path: str, own_headers: dict[str, str], body: bytes, reply: Reply
    ) -> AsyncGenerator[tuple[bytes, bool], None]:
        """Yields (data, whole): one whole body, or each event of a stream. Closing it drops the connection."""
        key = self.key()
        headers = {"content-type": "application/json", **own_headers, **self.spec.headers}
        if key and path == "/messages":
            headers["x-api-key"] = key
        if key and not (path == "/messages" and self._url.hostname == "api.anthropic.com"):
            headers["authorization"] = f"Bearer {key}"
            if "api-version=" in self._url.query:  # Azure's dated URLs
                headers["api-key"] = key
        base = re.sub(r"/(chat/completions|responses|messages)$", "", self._url.path.rstrip("/"))
        if path == "/messages" and not base.endswith("/v1"):  # Anthropic's clients are given the URL without it
            base += "/v1"
        url = self._url._replace(path=base + path, fragment="").geturl()
        loop = asyncio.get_running_loop()
        # A model says nothing while it thinks, or until a reply that is not streamed is whole.
        silence = self.spec.timeout_seconds or (60 if 0 < reply.limit <= _SHORT_ANSWER else 600)
        limit = loop.time() + silence
        content = io.BytesIO(body) if len(body) > 2**20 else body  # aiohttp sends a large body in pieces
        failure: type[RemoteError] = RemoteError
        problem = "ended its stream before the answer was whole; try again"
        ended = False  # the stream said that it was done
        try:
            async with asyncio.timeout_at(limit):
                response = await _session(loop).post(url, data=content, headers=headers, **self.options)
            async with response:
                reply.heard = True
                kind = response.headers.get("content-type", "")
                streamed = response.status < 300 and ("event-stream" in kind or (reply.streamed and "json" not in kind))
                events, pieces, size = EventSplitter(), [], 0
                while not response.content.at_eof():
                    async with asyncio.timeout_at(limit):
                        piece = await response.content.readany()
                    size += len(piece)
                    if size > MAX_REPLY_BYTES:
                        raise RemoteError(f"{self.label} sent over {MAX_REPLY_BYTES:,} bytes; check the url")
                    if not streamed:
                        pieces.append(piece)
                        if piece.strip():  # blanks and comments only keep the connection open
                            limit = loop.time() + silence
                        continue
                    for event in events.feed(piece):
                        if event == b"[DONE]":  # wait for the body's end, so that the connection can be used again
                            ended, limit = True, loop.time() + 0.05
                        else:
                            yield event, False
                            limit = loop.time() + (0.05 if ended else silence)
                if response.status >= 300:
                    reply.free = response.status not in (504, 524)
                    said = b"".join(pieces)
                    raise status_error(self.label, response.status, response.headers, said, key, reply.prompt)
                if not streamed:
                    yield b"".join(pieces), True
                    return
                for event in events.feed(b"\n\n"):
                    if event != b"[DONE]":
                        yield event, False
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            cause = scrub(getattr(error, "message", "") or str(error), key)
            if isinstance(error, _NEVER_SENT):
                reply.free = True
                failure, problem = (
                    Unreachable,
                    f"cannot be reached ({cause}); check the url and that the server is running",
                )
            elif isinstance(error, TimeoutError) and not ended:
                failure, problem = TimedOut, f"was silent for {silence:g} s; try later or raise timeout_seconds"
            elif not ended:
                failure, problem = (
                    Unreachable,
                    f"dropped the connection before its answer was whole ({cause}); try again",
                )
        # Past the finish reason, only the usage can be missing. Some servers give no reason, but only a whole answer
        # is followed by its usage and the end.
        if not (reply.finish or (ended and (reply.usage or reply.calls))):
            # Raised out here so that it keeps no link to aiohttp's error, which holds the request and its key.
            raise failure(f"{self.label} {problem}", retryable=True)


class EventSplitter:
    """Server-sent events, split as bytes: text-level line splitters also break at U+2028, which JSON may hold raw."""

    def __init__(self) -> None:
        self._rest = bytearray()  # of a line that has not ended
        self._after_cr = False
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes."""
        fresh = chunk.removeprefix(b"\n") if self._after_cr else chunk  # a CRLF split between two chunks
        self._after_cr = chunk.endswith(b"\r")
        fresh = fresh.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        self._rest += fresh
        if b"\n" not in fresh:
            return []
        *lines, rest = bytes(self._rest).split(b"\n")
        self._rest = bytearray(rest)
        events = []
        for line in lines:
            name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if name == b"data":
                self._data.append(value.removeprefix(b" "))
            elif name == b"error":  # older llama.cpp servers report a failure in a field of its own
                self._data.append(b'{"error":' + value + b"}")
            elif not line:
                events.append(b"\n".join(self._data).strip())
                self._data = []
        return [event for event in events if event]


@cache
def _session(loop: asyncio.AbstractEventLoop) -> aiohttp.ClientSession:
    """One pool for every model, so a router needs no closing. Idle connections end by themselves after 15 s."""
    connector = aiohttp.TCPConnector(limit=0)
    session = aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
    owner = os.getpid()

    async def end() -> None:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()  # or a call under way would take the closing for a failure of its model
        await session.close()

    @atexit.register
    def close() -> None:
        if os.getpid() == owner and loop.is_running():
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(end(), loop).result(1)

    return session
