"""One attempt's answer, put together from one body or from a stream's events, in any wire format."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kenroute.errors import RemoteError, TooLong
from kenroute.messages.native import Passed, Relayed, Thought
from kenroute.messages.written_calls import written_calls
from kenroute.models.backend import Generation, Prompt
from kenroute.models.remote.billing.tariff import TIERS, Extras
from kenroute.models.remote.habits import Habits
from kenroute.models.remote.replies import logprobs
from kenroute.models.remote.replies.finishes import finish_of
from kenroute.models.remote.replies.pieces import ToolCalls
from kenroute.models.remote.replies.text import ArrivingText
from kenroute.models.remote.replies.usage import read_audio, read_usage
from kenroute.models.remote.reshaping import as_offered
from kenroute.models.remote.tokens import MEDIA_TOKENS, context_for, estimate_tokens, fills_a_context, measure, was_cut
from kenroute.records import Json, Usage
from kenroute.textfiles import whole

_LONGEST_NAME = 300
_LONGEST_TOKEN = 16  # characters, on average over a whole answer


class Reply:
    # How far the exchange has come.
    sent = math.inf  # when the request went out, by time.monotonic
    heard = False  # the server sent its headers
    free = False  # known not to be billed
    limit_is_ours = False
    passes = False  # to its caller as it is, since both speak one API
    _has_relayed = False
    _is_wanted = True
    _is_watched = False

    # What a wire format has read, beside the text, the calls and the state.
    finish: str | None = None
    usage: Usage | None = None  # the provider's own
    thinking = ""  # what came in fields of its own
    refusal = ""
    has_unknown = False  # blocks or items
    _version = ""

    def __init__(self, prompt: Prompt, name: str, habits: Habits, limit: int, mark: Json) -> None:
        """`mark` says whose its state is."""
        self.prompt = prompt
        self.name = name
        self.habits = habits
        self.limit = limit  # in tokens; 0 if there is none
        self.size = measure(prompt)
        # A draft that is held back is streamed too, so that it stops costing when its caller leaves. The exception
        # is for llama-server, which gives no log-probabilities in a stream with tools.
        is_awaited = prompt.call.on_text and not (prompt.capture.logprobs and prompt.settings.tools)
        self.streamed = bool(prompt.on_text or prompt.watch or is_awaited)
        # A listed model refuses a prompt that does not fit.
        self._may_be_cut = not habits.listing.seller and self.size.tokens > habits.context
        self._mark, self._on_piece = mark, prompt.on_piece
        self.text = ArrivingText(prompt, habits, self._may_be_cut, self._show_thought)
        self.body: Json = {}  # in the API's own form
        self.changes: list[str] = []  # to the request
        self._events: list[Json] | None = None  # that are still to be relayed
        self.calls = ToolCalls()
        self.state: Json = {}
        self.logprobs: list[Any] = []  # entries in OpenAI's form
        self.extras = Extras()
        self.items: list[Any] = []  # what a wire format must keep from one event to the next

    @property
    def released(self) -> bool:
        """Whether text has been passed on, after which nothing may be retried."""
        return self.text.has_sent or self._is_watched or self._has_relayed

    @property
    def has_output(self) -> bool:
        return bool(self.text.content or self.thinking or self.refusal or self.calls or self.has_unknown)

    @property
    def has_stalled(self) -> bool:
        """Silence up to the request's deadline is a stall, unless the call only had a moment left."""
        return not self.heard and time.monotonic() - self.sent > 0.1 and self.prompt.call.remaining() <= 0.01

    def write(self, text: str) -> None:
        self.text.write(text, bool(self.thinking))

    def think(self, text: str, field: str = "reasoning_content", *, is_state: bool = False) -> None:
        self.thinking += text
        if text or is_state:
            self._show_thought(text, field)

    def relay(self, event: Json, *, binds: bool) -> None:
        """Events are held until one says something, so that an empty reply can still give way."""
        if not (self.passes and self.prompt.call.on_text and self._is_wanted):
            return
        self._events = self._events or []
        self._events.append(event)
        self.text.on_text = None
        if self._on_piece and (binds or self._has_relayed) and not self._may_be_cut:
            events, self._events, self._has_relayed = self._events, [], True
            self._on_piece(Relayed(events))

    def _show_thought(self, text: str, field: str = "reasoning_content") -> None:
        if self._on_piece and self.text.on_text and not self.text.has_sent:
            self._on_piece(Thought(text, partial(_marked, self.state, self._mark), field))

    def count(self, block: Any) -> None:
        """Servers that report usage on every chunk give running totals, so the last one wins."""
        if block and (usage := read_usage(block)):
            self.usage = usage if usage.input_tokens else replace(usage, input_tokens=self.size.tokens)
            self.extras.audio_read, self.extras.audio_written = read_audio(block)

    def served_by(self, model: object, tier: object) -> None:
        """A provider answers for an alias such as gpt-4o under the dated name of the model behind it."""
        if isinstance(model, str) and model and model != self.name:
            self._version = whole(model[:_LONGEST_NAME])
        if tier in TIERS:
            self.extras.tier = str(tier)

    def abandon(self) -> None:
        """Nobody waits for it any more. It is read on for its usage alone."""
        self._is_wanted = False
        self.text.on_text = None

    async def stopped(self) -> bool:
        """Show the answer to the prompt's watcher, once it is long enough. True if no more is to be read."""
        prompt, text = self.prompt, self.text.answer
        if not self._is_wanted:
            if len(self.text.content) + len(self.thinking) <= _LONGEST_TOKEN * self.limit:
                return False
            self.finish = "stopped"  # its server ignores the limit
            return True
        if prompt.watch is None or self._is_watched or self.finish or self.calls or not text:
            return False
        entries = self._entries(text)
        seen = len(entries) or estimate_tokens(text)
        if seen < prompt.watch_after:
            return False
        self._is_watched = True
        usage = self.estimate()
        usage = replace(usage, output_tokens=usage.reasoning_tokens + seen)
        start = Generation(text, "stopped", usage, logprobs=logprobs.values(entries), version=self._version)
        if await prompt.watch(start):
            return False
        if prompt.cap:  # only its usage shows how much the model thought before it wrote
            self.abandon()
            return False
        self.finish = "stopped"
        return True

    def generation(self) -> Generation:
        """The finished answer. Raises where it is not whole, or answers only a part of the prompt."""
        prompt, usage = self.prompt, self.usage
        is_at_limit = usage and 0 < self.limit <= usage.output_tokens
        said = self.finish = (self.finish or ("length" if is_at_limit else "stop")).lower()
        finish = "content_filter" if self.refusal else finish_of(said) or "stop"
        if finish == "broken":
            raise RemoteError(f"{self.name} broke off its answer (finish reason '{said}'); try again", retryable=True)
        if usage and was_cut(prompt, self.size, usage):
            raise TooLong(f"{self.name} {self._cut(usage, 'has')}")
        self.habits.context = max(self.habits.context, context_for(self.size.tokens))

        inline, text = self.text.finish(finish)
        calls, tools, passes = self.calls.finished(), prompt.settings.tools, self.passes
        if tools and not (calls or self._has_relayed) and prompt.settings.tool_choice != "none":
            text, calls = written_calls(text, tools)
            passes &= not calls
        calls = tuple(as_offered(call, tools) for call in calls)
        self.text.send(self.text.answer if self.text.has_sent and not calls else text)
        text = text or whole(self.refusal)
        held = (Relayed(self._events),) if self._events else ()
        entries = [] if calls else self._entries(text)
        caller_wants_logprobs = self.logprobs and (prompt.settings.extra_body or {}).get("logprobs")
        answer = Generation(
            text,
            "tool_calls" if calls and finish == "stop" else finish,
            usage or self.estimate(),
            calls,
            logprobs.values(entries) if prompt.capture.logprobs and text else None,
            thinking=whole("\n\n".join(filter(None, (self.thinking.strip(), inline)))),
            alternatives=logprobs.alternatives(entries) if prompt.capture.top_k else (),
            raw_logprobs={"content": self.logprobs} if caller_wants_logprobs else None,
            refused=bool(self.refusal),
            state=self.state,
            version=self._version,
            is_cut_by_us=finish == "length" and self.limit_is_ours,
            pieces=(*held, Passed(self.body)) if passes else (),
            is_opaque=passes and self.has_unknown,
        )
        if usage:
            self.habits.note(self.size, usage, self._seen_tokens())
            if self.limit:
                self.habits.overrun.note(usage.output_tokens - self.limit)
            self.habits.longest.note(usage.output_tokens if self.limit_is_ours or not self.limit else 0)
        return replace(answer, warnings=tuple(f"{self.name} {warning}" for warning in self._warnings(answer, said)))

    def _warnings(self, answer: Generation, said: str) -> Iterator[str]:
        yield from self.changes
        if finish_of(said) is None:
            yield "gave an unknown finish reason, so its answer may not be whole"
        if not (answer.text or answer.tool_calls or answer.is_opaque):
            hint = "; a reasoning model may need thinking_tokens" if answer.finish_reason == "length" else ""
            yield f"returned no text{hint}"
        if self.usage is None and self.prompt.cap:
            yield "reported no usage, so the most that the call can have cost counts against the cap"
        elif self.usage is None:
            yield "reported no usage, so its tokens and cost are estimates"
        elif fills_a_context(self.usage.input_tokens) and self.size.tokens > 1.5 * self.usage.input_tokens:
            yield self._cut(self.usage, "may have")
        if self.prompt.capture.logprobs and answer.text and not answer.tool_calls and answer.logprobs is None:
            hint = ", only values that cannot be such, as raw logits are" if self.logprobs else ""
            yield f"gave no log-probabilities{hint}"

    def _cut(self, usage: Usage, verb: str) -> str:
        return (
            f"read {usage.input_tokens:,} tokens of a prompt of about {self.size.tokens:,}, so its server {verb} "
            "cut it; raise the server's context length, or set context_tokens"
        )

    def _entries(self, text: str) -> Sequence[Any]:
        has_thought = self.thinking or text != self.text.content or (self.usage and self.usage.reasoning_tokens)
        return logprobs.of_answer(self.logprobs, text) if has_thought and text.strip() else self.logprobs

    def _seen_tokens(self) -> int:
        return estimate_tokens(self.text.content + self.thinking + self.refusal + self.calls.text())

    def estimate(self) -> Usage:
        """What has come so far, and the thinking that this model usually keeps to itself."""
        habits = self.habits
        hidden = round(habits.hidden_tokens if self.has_output else habits.hidden_tokens / 2)
        written = max(self._seen_tokens(), len(self.logprobs)) + hidden
        if self.limit:
            written = min(written, habits.most_output(self.limit))
        thought = min(hidden + estimate_tokens(self.thinking + self.text.splitter.thinking), written)
        read = round(self.size.tokens * habits.input_ratio) + self.size.media * MEDIA_TOKENS
        return Usage(read, written, int(read * habits.cached_share), reasoning_tokens=thought)


def _marked(state: Json, mark: Json) -> Json:
    return state | mark if state else {}
