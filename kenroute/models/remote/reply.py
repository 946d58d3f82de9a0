"""One attempt's answer and bill, put together from one body or from a stream's events, in any wire format."""

import json
import math
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np

from kenroute.errors import TierError
from kenroute.models.backend import Generation, Prompt
from kenroute.models.remote.tokens import estimate_input, estimate_tokens, worst_case
from kenroute.records import ToolCall, Usage
from kenroute.textfiles import whole

_FINISHES = {
    "stop": "stop eos eos_token end_turn stop_sequence complete completed tool_calls tool_call tool_use function_call",
    "length": "length max_tokens max_output_tokens model_length model_context_window_exceeded incomplete",
    "content_filter": "content_filter refusal safety recitation guardrail_intervened",
    "stopped": "stopped",
    "broken": "error abort aborted cancelled canceled failed timeout insufficient_system_resource",
}
_FINISH = {word: finish for finish, words in _FINISHES.items() for word in words.split()}


class Reply:
    def __init__(self, prompt: Prompt, name: str) -> None:
        self.prompt, self.name = prompt, name
        self.streamed = bool(prompt.on_text or prompt.watch)
        self.finish: str | None = None
        self.usage: Usage | None = None
        self.logprobs: list[Any] = []
        self.refused = False
        self.heard = False  # the server sent its headers
        self.free = False  # known not to be billed
        self.released = False  # text has been passed on, after which nothing may be retried
        self._watch = prompt.watch
        self._text = ""
        self._half = ""  # an emoji can arrive as two JSON escapes in two events
        self._calls: list[dict[str, str]] = []
        self._open: dict[object, dict[str, str]] = {}  # the call that each index continues

    @asynccontextmanager
    async def billed(self) -> AsyncIterator[None]:
        """Reserve the most that the attempt can use, and settle whatever becomes of it."""
        worst = worst_case(self.prompt)
        await self.prompt.reserve(worst)
        try:
            yield
        finally:
            self.prompt.settle(Usage() if self.free else self.usage or worst)

    def count(self, read: object, written: object) -> None:
        """Servers that report usage on every chunk give running totals, so the last one wins."""
        if isinstance(read, int) and isinstance(written, int) and 0 < read < 2**40 and 0 <= written < 2**40:
            self.usage = Usage(read, written)

    def write(self, text: str, *, final: bool = False) -> None:
        text, self._half = self._half + text, ""
        if "\ud800" <= text[-1:] <= "\udbff" and not final:
            text, self._half = text[:-1], text[-1]
        if text := whole(text):
            self._text += text
            if self.prompt.on_text:
                self.released = True
                self.prompt.on_text(text)

    def add_call(self, index: object, id: object, name: object, arguments: object) -> None:
        call = self._open.get(index)
        # Some servers number every call 0; a new id with a name then starts the next one.
        if call is None or (name and id and call["id"] not in ("", str(id))):
            call = self._open[index] = {"id": "", "name": "", "arguments": ""}
            self._calls.append(call)
        call["id"] = call["id"] or str(id or "")
        call["name"] = call["name"] or str(name or "")
        if arguments:
            call["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)

    async def stopped(self) -> bool:
        """Show the answer to the prompt's watcher, once it is long enough. True if it is not wanted."""
        if self._watch is None or self.finish or self._calls:
            return False
        if (len(self.logprobs) or estimate_tokens(self._text)) < self.prompt.watch_after:
            return False
        watch, self._watch = self._watch, None
        self.released = True  # a retry would be watched a second time
        if not await watch(Generation(self._text, "stopped", self._estimate(), logprobs=self._logprobs())):
            self.finish = "stopped"
        return self.finish == "stopped"

    def generation(self) -> Generation:
        """The finished answer. Raises TierError where the server says that it is not whole."""
        self.write("", final=True)
        text, warnings = self._text, []
        said = (self.finish or "stop").lower()
        finish = "content_filter" if self.refused else _FINISH.get(said, "stop")
        if finish == "broken":
            raise TierError(f"{self.name} broke off its answer (finish reason '{said}'); try again", retryable=True)
        if said not in _FINISH:
            warnings.append(f"{self.name} gave an unknown finish reason, so its answer may not be whole")
        calls = tuple(
            ToolCall(call["id"] or f"call_{uuid.uuid4().hex[:24]}", call["name"], whole(call["arguments"] or "{}"))
            for call in self._calls
        )
        if calls and finish == "length":
            raise TierError(f"{self.name} reached max_tokens inside a tool call; raise max_tokens")
        if not all(call.name for call in calls):
            raise TierError(f"{self.name} sent a tool call with no name; try again", retryable=True)
        if not text and not calls:
            hint = "; a reasoning model may need a higher max_tokens" if finish == "length" else ""
            warnings.append(f"{self.name} returned no text{hint}")
        if self.usage is None:
            self.usage = self._estimate()
            warnings.append(f"{self.name} reported no usage, so its tokens and cost are estimates")
        logprobs = self._logprobs()
        if self.prompt.capture.logprobs and text and not calls and logprobs is None:
            warnings.append(f"{self.name} gave no log-probabilities")
        if calls and finish == "stop":
            finish = "tool_calls"
        return Generation(text, finish, self.usage, calls, logprobs, warnings=tuple(warnings))

    def _estimate(self) -> Usage:
        written = estimate_tokens(self._text + "".join(call["name"] + call["arguments"] for call in self._calls))
        return Usage(estimate_input(self.prompt), min(written, self.prompt.settings.max_tokens or written))

    def _logprobs(self) -> np.ndarray | None:
        if not (self.prompt.capture.logprobs and self.logprobs and self._text) or self._calls:
            return None
        if not all(isinstance(value, int | float) and math.isfinite(value) for value in self.logprobs):
            return None
        return np.minimum(np.array(self.logprobs, dtype=np.float64), 0)
