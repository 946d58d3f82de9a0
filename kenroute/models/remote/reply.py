"""Putting a chat completion together, from one body or from a stream's events."""

import codecs
import json
import math
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from kenroute.errors import TierError
from kenroute.models.backend import Generation, Prompt
from kenroute.models.remote.tokens import estimate_input, estimate_tokens
from kenroute.records import ToolCall, Usage

_FINISHES = {
    "stop": "stop eos eos_token end_turn stop_sequence complete completed tool_calls tool_call tool_use function_call",
    "length": "length max_tokens max_output_tokens model_length model_context_window_exceeded incomplete",
    "content_filter": "content_filter refusal safety recitation guardrail_intervened",
    "broken": "error abort aborted cancelled canceled failed timeout insufficient_system_resource",
}
_FINISH = {word: finish for finish, words in _FINISHES.items() for word in words.split()}


class Reply:
    """One attempt's answer so far. `add` raises TypeError, ValueError, KeyError or AttributeError on a wrong shape."""

    def __init__(self, prompt: Prompt, name: str) -> None:
        self.prompt, self.name = prompt, name
        self.finish: str | None = None
        self.usage: Usage | None = None
        self.released = False  # whether the caller has seen text, after which nothing may be retried
        self._texts: list[str] = []
        self._calls: list[dict[str, str]] = []
        self._open: dict[object, dict[str, str]] = {}  # the call that each index continues
        self._logprobs: list[Any] = []
        self._refused = False
        # An emoji can arrive as two JSON escapes in two events.
        self._pairs = codecs.getincrementaldecoder("utf-16-le")("replace")

    def add(self, body: Mapping[str, Any]) -> None:
        """Take a whole completion or one chunk."""
        if isinstance(usage := body.get("usage"), dict):
            self.count(usage.get("prompt_tokens"), usage.get("completion_tokens"))
        for choice in (body.get("choices") or [])[:1]:
            message = choice.get("delta") or choice.get("message") or {}
            content = message.get("content")
            if isinstance(content, list):
                content = "".join(part["text"] for part in content if part.get("type") == "text")
            self._refused |= bool(message.get("refusal"))
            for number, call in enumerate(message.get("tool_calls") or ()):
                self._add_call(call.get("index", number) if choice.get("delta") else object(), call)
            if isinstance(logprobs := choice.get("logprobs"), dict):
                self._logprobs += [entry.get("logprob") for entry in logprobs.get("content") or ()]
            self.write(content or message.get("refusal") or "")
            if choice.get("finish_reason"):
                self.finish = str(choice["finish_reason"])

    def count(self, read: object, written: object) -> None:
        """Servers that report usage on every chunk give running totals, so the last one wins."""
        if isinstance(read, int) and isinstance(written, int) and 0 < read < 2**40 and 0 <= written < 2**40:
            self.usage = Usage(read, written)

    def write(self, text: str, *, final: bool = False) -> None:
        if text := self._pairs.decode(text.encode("utf-16-le", "surrogatepass"), final):
            self._texts.append(text)
            if self.prompt.on_text:
                self.released = True
                self.prompt.on_text(text)

    def _add_call(self, index: object, fragment: Mapping[str, Any]) -> None:
        function, given_id = fragment.get("function") or {}, str(fragment.get("id") or "")
        call = self._open.get(index)
        # Some servers number every call 0; a new id with a name then starts the next one.
        if call is None or (function.get("name") and call["id"] and given_id not in ("", call["id"])):
            call = self._open[index] = {"id": "", "name": "", "arguments": ""}
            self._calls.append(call)
        arguments = function.get("arguments") or ""
        call["id"] = call["id"] or given_id
        call["name"] = call["name"] or str(function.get("name") or "")
        call["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)

    def generation(self) -> Generation:
        """The finished answer. Raises TierError where the server says that it is not whole."""
        self.write("", final=True)
        text, warnings = "".join(self._texts), []
        said = (self.finish or "stop").lower()
        finish = "content_filter" if self._refused else _FINISH.get(said, "stop")
        if finish == "broken":
            raise TierError(f"{self.name} broke off its answer (finish reason '{said}'); try again", retryable=True)
        if said not in _FINISH:
            warnings.append(f"{self.name} gave an unknown finish reason, so its answer may not be whole")
        calls = tuple(
            ToolCall(call["id"] or f"call_{uuid.uuid4().hex[:24]}", call["name"], _mended(call["arguments"] or "{}"))
            for call in self._calls
        )
        if calls and finish == "length":
            raise TierError(f"{self.name} reached max_tokens inside a tool call; raise max_tokens")
        if not all(call.name for call in calls):
            raise TierError(f"{self.name} sent a tool call with no name; try again", retryable=True)
        if not text and not calls:
            hint = "; a reasoning model may need a higher max_tokens" * (finish == "length")
            warnings.append(f"{self.name} returned no text{hint}")
        usage = self.usage
        if usage is None:
            written = estimate_tokens(text + "".join(call.name + call.arguments for call in calls))
            usage = Usage(estimate_input(self.prompt), min(written, self.prompt.settings.max_tokens or written))
            warnings.append(f"{self.name} reported no usage, so its tokens and cost are estimates")
        logprobs = None
        if self.prompt.capture.logprobs and text and not calls:
            if self._logprobs and all(isinstance(x, int | float) and math.isfinite(x) for x in self._logprobs):
                logprobs = np.minimum(np.array(self._logprobs, dtype=np.float64), 0)
            else:
                warnings.append(f"{self.name} gave no log-probabilities")
        finish = "tool_calls" if calls and finish == "stop" else finish
        return Generation(text, finish, usage, calls, logprobs, warnings=tuple(warnings))


def _mended(text: str) -> str:
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
