"""A scriptable OpenAI-compatible server on loopback, which can misbehave in the ways that real ones do.

    with Upstream(Fail(429, headers={"retry-after": "0"}), Say("Bram Stoker")) as large:
        ...                                   # point a tier at large.url
    large.requests[0].body["messages"]        # also .headers (lower-case names) and .path

Each request takes the next step, and the last step repeats. A step is a `Say`, `Fail`, `Raw` or `Stall`, a string
(short for `Say`), or a function from the `Request` to any of these:

    Upstream(lambda request: Fail(503) if random.random() < 0.2 else request.question.upper(), keep=False)

`Say` streams when the request asks for it. `count` is the number of requests, `peak` the most at once, and the event
`dropped` is set when a client hangs up early. `dead_url()` gives a URL that refuses connections.
"""

import json
import re
import select
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    path: str
    headers: dict
    body: dict

    @property
    def question(self):
        return [message for message in self.body["messages"] if message["role"] == "user"][-1]["content"]


@dataclass
class Say:
    text: str | None = "ok"
    logprob: float | None = -0.1  # of each word, sent when asked for; None never sends any
    tool_calls: tuple = ()  # (name, arguments) pairs
    finish: str | None = None
    usage: tuple | None = (10, 5)
    cache: tuple | None = None  # of the input tokens: those read from a cache, and those written to it
    delay: float = 0  # seconds before the reply
    gap: float = 0  # seconds between a stream's events
    cut_after: int | None = None  # drop the connection after this many of a stream's events
    usage_on_every_chunk: bool = False
    hold: threading.Event | None = None  # reply only once this is set
    model: str | None = None  # the name in the reply, in place of the request's


@dataclass
class Fail:
    status: int = 500
    body: object = None  # bytes and text go as they are, anything else as JSON
    headers: dict = field(default_factory=dict)


@dataclass
class Raw:
    """A 200 with exactly these pieces as its body."""

    pieces: object  # an iterable of bytes, which may be endless
    content_type: str = "text/event-stream"
    gap: float = 0
    cut: bool = False  # drop the connection instead of ending the body


@dataclass
class Stall:
    """Say nothing until the client leaves."""


def event(delta=None, finish=None, logprobs=None, **top):
    """One streamed chunk, as bytes. With neither a delta nor a finish reason it has no choices."""
    choice = {"index": 0, "delta": delta or {}, "finish_reason": finish, "logprobs": logprobs}
    chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": ""}
    chunk |= {"choices": [choice] if delta or finish else [], **top}
    return b"data: " + json.dumps(chunk, ensure_ascii=False).encode(errors="backslashreplace") + b"\n\n"


DONE = b"data: [DONE]\n\n"
_bound = []


def dead_url():
    """The port stays bound, with nobody listening, so that no other server can take it."""
    _bound.append(socket.socket())
    _bound[-1].bind(("127.0.0.1", 0))
    return f"http://127.0.0.1:{_bound[-1].getsockname()[1]}/v1"


class Upstream:
    def __init__(self, *steps, keep=True, host="127.0.0.1"):
        self.steps = list(steps) or [Say()]
        self.requests = []  # empty with keep=False, for long runs
        self.count = self.peak = self.connections = self._active = 0
        self.arrived, self.dropped, self._closing = threading.Event(), threading.Event(), threading.Event()
        self._keep, self._lock = keep, threading.Lock()
        self._server = _Server((host, 0), _Handler)
        self._server.upstream = self
        self.url = f"http://{host}:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _next(self, request):
        with self._lock:
            self.count += 1
            self._active += 1
            self.peak = max(self.peak, self._active)
            if self._keep:
                self.requests.append(request)
            step = self.steps.pop(0) if len(self.steps) > 1 else self.steps[0]
        self.arrived.set()
        step = step(request) if callable(step) else step
        return Say(step) if isinstance(step, str) else step


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        self.upstream = self.server.upstream
        self.upstream.connections += 1
        try:
            super().handle()
        except OSError:
            self.upstream.dropped.set()

    def do_POST(self):
        size = int(self.headers["content-length"])
        if len(sent := self.rfile.read(size)) < size:
            raise ConnectionResetError
        body = json.loads(sent)
        if self.upstream._closing.is_set():  # a connection kept alive past the server's end
            self.close_connection = True
            return
        step = self.upstream._next(Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body))
        try:
            while isinstance(step, Stall) or (getattr(step, "hold", None) and not step.hold.is_set()):
                self._wait(0.02)
            self._wait(getattr(step, "delay", 0))
        finally:
            with self.upstream._lock:
                self.upstream._active -= 1
        if isinstance(step, Fail):
            error = {"error": {"message": "scripted failure", "type": "server_error"}}
            self._send(step.status, error if step.body is None else step.body, step.headers)
        elif isinstance(step, Raw):
            self._stream(step)
        else:
            self._say(step, body)

    def _wait(self, seconds):
        gone = seconds and select.select([self.connection], [], [], seconds)[0]
        if gone or self.upstream._closing.is_set():
            raise ConnectionResetError

    def _send(self, status, body, headers):
        kind = "text/html" if isinstance(body, str | bytes) else "application/json"
        body = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"content-type": kind, "content-length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, raw):
        self.send_response(200)
        self.send_header("content-type", raw.content_type)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in raw.pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            self._wait(raw.gap)
        if raw.cut:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def _say(self, say, body):
        def logprobs(words):
            if body.get("logprobs") and say.logprob is not None:
                return {"content": [{"token": w, "logprob": say.logprob, "top_logprobs": []} for w in words]}

        words = re.findall(r"\s*\S+|\s+", say.text or "")
        finish = say.finish or ("tool_calls" if say.tool_calls else "stop")
        model, usage = say.model or body.get("model"), {}
        if say.usage:
            read, written = say.usage
            usage["usage"] = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        if say.cache:
            usage["usage"]["prompt_tokens_details"] = {
                "cached_tokens": say.cache[0],
                "cache_write_tokens": say.cache[1],
            }
        calls = [
            {"id": f"call_{self.upstream.count}_{n}", "type": "function"}
            | {"function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)}}
            for n, (name, given) in enumerate(say.tool_calls)
        ]
        if not body.get("stream"):
            message = {"role": "assistant", "content": say.text} | ({"tool_calls": calls} if calls else {})
            choice = {"index": 0, "message": message, "finish_reason": finish, "logprobs": logprobs(words)}
            head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": model}
            return self._send(200, head | {"choices": [choice]} | usage, {})
        each = {"model": model} | (usage if say.usage_on_every_chunk else {})
        pieces = [event({"role": "assistant", "content": ""})]
        pieces += [event({"content": word}, logprobs=logprobs([word]), **each) for word in words]
        for index, call in enumerate(calls):
            name, text = call["function"]["name"], call["function"]["arguments"]
            pieces.append(event({"tool_calls": [call | {"index": index, "function": {"name": name, "arguments": ""}}]}))
            for start in range(0, len(text), 5):
                fragment = {"index": index, "function": {"arguments": text[start : start + 5]}}
                pieces.append(event({"tool_calls": [fragment]}))
        pieces.append(event(finish=finish, **each))
        if usage and body.get("stream_options", {}).get("include_usage"):
            pieces.append(event(**usage))
        self._stream(Raw([*pieces, DONE][: say.cut_after], gap=say.gap, cut=say.cut_after is not None))
