"""One attempt's answer and bill, put together from one body or from a stream's events, in any wire format."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from kenroute.errors import TierError
from kenroute.models.backend import Generation, Prompt
from kenroute.models.remote.replies import logprobs
from kenroute.models.remote.replies.finishes import finish_of
from kenroute.models.remote.replies.pieces import ToolCalls
from kenroute.models.remote.replies.usage import read_usage
from kenroute.models.remote.tokens import Habits, estimate_input, estimate_tokens
from kenroute.records import Usage
from kenroute.textfiles import whole
from kenroute.thinking import ThinkingSplitter, marks_for, split_thinking, starts_inside

_STOPPED_MARGIN = 1.4
_LONGEST_NAME = 300


class Reply:
    def __init__(self, prompt: Prompt, name: str, habits: Habits) -> None:
        self.prompt, self.name, self._habits = prompt, name, habits
        # A draft that is held back is streamed too, so that it stops costing when its caller leaves. The exception
        # is for llama-server, which gives no log-probabilities in a stream with tools.
        is_awaited = prompt.call.on_text and not (prompt.capture.logprobs and prompt.settings.tools)
        self.streamed = bool(prompt.on_text or prompt.watch or is_awaited)
        self.own_limit: int | None = None  # of a LangChain model, which holds where the prompt has none
        self.finish: str | None = None
        self.usage: Usage | None = None
        self.service_tier: str | None = None
        self._version = ""
        self.logprobs: list[Any] = []  # entries in OpenAI's form
        self.calls = ToolCalls()
        self.state: dict[str, Any] = {}
        self.thinking = ""  # what came in fields of its own
        self.refusal = ""
        self.items: list[Any] = []  # of a Responses stream: the output items that it has finished
        self.has_deltas = False  # and whether their text has come already
        self.heard = False  # the server sent its headers
        self.ended = False  # the stream said that it was done
        self.free = False  # known not to be billed
        self.released = False  # text has been passed on, after which nothing may be retried
        self._watch = prompt.watch
        self._marks = marks_for("".join(m.text for m in prompt.messages if m.role in ("system", "user")))
        self._splitter = ThinkingSplitter(self._marks, opened=habits.starts_inside_thinking)
        self._content = ""  # as it came, with any thinking in it
        self._text = ""
        self._half = ""  # an emoji can arrive as two JSON escapes in two events

    @asynccontextmanager
    async def billed(self) -> AsyncIterator[None]:
        """Reserve the most that the attempt can use, and settle whatever becomes of it."""
        worst = self._worst_case()
        await self.prompt.reserve(worst)
        while (now := self._worst_case()).output_tokens > 1.5 * worst.output_tokens:  # longer answers came meanwhile
            self.prompt.settle(Usage())
            await self.prompt.reserve(worst := now)
        try:
            yield
        finally:
            if self.usage or self.free:
                self.prompt.settle(self.usage or Usage())
            else:  # a closed stream stops the model; a whole reply may be written to its end for nobody
                self.prompt.settle(self._stopped_at(worst) if self.streamed else worst)

    @property
    def has_output(self) -> bool:
        return bool(self._content or self.thinking or self.refusal or self.calls)

    def count(self, block: object) -> None:
        """Servers that report usage on every chunk give running totals, so the last one wins."""
        if usage := read_usage(block):
            self.usage = usage if usage.input_tokens else replace(usage, input_tokens=estimate_input(self.prompt))

    def made_by(self, model: object) -> None:
        """A provider answers for an alias such as gpt-4o under the dated name of the model behind it."""
        if isinstance(model, str) and model and model != self.name:
            self._version = whole(model[:_LONGEST_NAME])

    def write(self, text: str, *, final: bool = False) -> None:
        text, self._half = self._half + text, ""
        if "\ud800" <= text[-1:] <= "\udbff" and not final:
            text, self._half = text[:-1], text[-1]
        text = whole(text)
        if text and not self._content and starts_inside(text, self._marks):
            self._splitter = ThinkingSplitter(self._marks, opened=True)
        self._content += text
        text = self._splitter.feed(text) + (self._splitter.finish() if final else "")
        self._text += text
        if text and self.prompt.on_text and (self.released or text.strip()):  # a blank answer can still give way
            self.released = True
            self.prompt.on_text(text)

    async def stopped(self) -> bool:
        """Show the answer to the prompt's watcher, once it is long enough. True if it is not wanted."""
        if self._watch is None or self.finish or self.calls or not self._text:
            return False
        entries, usage = self._entries(self._text), self._estimate()
        seen = len(entries) or estimate_tokens(self._text)
        if seen < self.prompt.watch_after:
            return False
        watch, self._watch = self._watch, None
        self.released = True  # a retry would be watched a second time
        usage = replace(usage, output_tokens=usage.reasoning_tokens + seen)
        start = Generation(self._text, "stopped", usage, logprobs=logprobs.values(entries), version=self._version)
        if not await watch(start):
            self.finish = "stopped"
        return self.finish == "stopped"

    def generation(self) -> Generation:
        """The finished answer. Raises TierError where the server says that it is not whole."""
        said = (self.finish or "stop").lower()
        finish = "content_filter" if self.refusal else finish_of(said) or "stop"
        if finish == "broken":
            raise TierError(f"{self.name} broke off its answer (finish reason '{said}'); try again", retryable=True)
        self.write("", final=True)
        inline, text = split_thinking(self._content, self._marks)
        if finish == "length" and self._habits.starts_inside_thinking and not (inline or self.released):
            inline, text = text, ""  # cut before the block that its template opened could close
        elif finish != "stopped" and self._content:
            self._habits.starts_inside_thinking = starts_inside(self._content, self._marks)
        text, calls = text or whole(self.refusal), self.calls.finished()
        entries = [] if calls else self._entries(text)
        wanted = self.prompt.capture.logprobs
        answer = Generation(
            text,
            "tool_calls" if calls and finish == "stop" else finish,
            self.usage or self._estimate(),
            calls,
            logprobs.values(entries) if wanted and text else None,
            thinking=whole("\n\n".join(filter(None, (self.thinking.strip(), inline)))),
            alternatives=logprobs.alternatives(entries) if self.prompt.capture.top_k else (),
            raw_logprobs={"content": self.logprobs} if self._caller_wants_logprobs() else None,
            refused=bool(self.refusal),
            state=self.state,
            version=self._version,
        )
        answer = replace(answer, warnings=self._warnings(answer, said))
        if self.usage:
            self._habits.note(self.prompt, self.usage, self._seen_tokens())
        self.usage = answer.usage
        return answer

    def _warnings(self, answer: Generation, said: str) -> tuple[str, ...]:
        warnings = []
        if finish_of(said) is None:
            warnings.append("gave an unknown finish reason, so its answer may not be whole")
        if not answer.text and not answer.tool_calls:
            hint = "; a reasoning model may need thinking_tokens" if answer.finish_reason == "length" else ""
            warnings.append(f"returned no text{hint}")
        if self.usage is None:
            warnings.append("reported no usage, so its tokens and cost are estimates")
        elif _looks_cut(self.usage.input_tokens, estimate_input(self.prompt)):
            warnings.append(
                f"read {self.usage.input_tokens:,} tokens of a prompt of about {estimate_input(self.prompt):,}, so "
                "its server may have cut it; raise the server's context length, or set context_tokens"
            )
        if self.prompt.capture.logprobs and answer.text and not answer.tool_calls and answer.logprobs is None:
            hint = ", only values that cannot be such, as raw logits are" if self.logprobs else ""
            warnings.append(f"gave no log-probabilities{hint}")
        return tuple(f"{self.name} {warning}" for warning in warnings)

    def _caller_wants_logprobs(self) -> bool:
        return bool(self.logprobs and (self.prompt.settings.extra_body or {}).get("logprobs"))

    def _entries(self, text: str) -> Sequence[Any]:
        has_thought = self.thinking or text != self._content or (self.usage and self.usage.reasoning_tokens)
        return logprobs.of_answer(self.logprobs, text) if has_thought and text.strip() else self.logprobs

    def _worst_case(self) -> Usage:
        worst = self._habits.worst_case(self.prompt)
        if self.prompt.settings.max_tokens is None and isinstance(self.own_limit, int) and self.own_limit > 0:
            return replace(worst, output_tokens=self.own_limit)
        return worst

    def _seen_tokens(self) -> int:
        return estimate_tokens(self._content + self.thinking + self.refusal + self.calls.text())

    def _stopped_at(self, worst: Usage) -> Usage:
        """A cap has to hold against the real bill, so this errs high: a model writes on until it sees the close."""
        usage = self._estimate()
        written = min(round(usage.output_tokens * _STOPPED_MARGIN), max(worst.output_tokens, usage.output_tokens))
        return replace(usage, output_tokens=written)

    def _estimate(self) -> Usage:
        """What has come so far, and the thinking that this model usually keeps to itself."""
        hidden = self._habits.hidden_tokens if self.has_output else self._habits.hidden_tokens / 2
        written = max(self._seen_tokens(), len(self.logprobs)) + round(hidden)
        if self.prompt.settings.max_tokens:
            written = min(written, self._worst_case().output_tokens)
        thought = min(round(hidden) + estimate_tokens(self.thinking + self._splitter.thinking), written)
        read = self._habits.input_tokens(self.prompt)
        return Usage(read, written, int(read * self._habits.cached_share), reasoning_tokens=thought)


def _looks_cut(read: int, estimated: int) -> bool:
    """Ollama drops what does not fit, and says nothing. Contexts are powers of two; estimates can be twice too high."""
    fills_a_context = read >= 0.97 * 2 ** (read - 1).bit_length()
    return read >= 1000 and estimated > read * (1.5 if fills_a_context else 3)
