"""One attempt's answer and bill, put together from one body or from a stream's events, in any wire format."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kenroute.errors import RemoteError, TooLong
from kenroute.messages.thinking import ThinkingSplitter, marks_for, split_thinking, starts_inside
from kenroute.models.backend import Generation, Prompt
from kenroute.models.remote.billing.tariff import Extras
from kenroute.models.remote.replies import logprobs
from kenroute.models.remote.replies.finishes import finish_of
from kenroute.models.remote.replies.pieces import ToolCalls
from kenroute.models.remote.replies.usage import read_audio, read_usage
from kenroute.models.remote.tokens import Habits, estimate_input, estimate_tokens, fills_a_context, was_cut
from kenroute.records import Usage
from kenroute.textfiles import whole

_STOPPED_MARGIN = 1.4
_LONGER = "raise the server's context length, or set context_tokens"
_LONGEST_NAME = 300
_LONGEST_TOKEN = 16  # characters, on average over a whole answer


class Reply:
    def __init__(self, prompt: Prompt, name: str, habits: Habits) -> None:
        self.prompt, self.name, self._habits = prompt, name, habits
        # A draft that is held back is streamed too, so that it stops costing when its caller leaves. The exception
        # is for llama-server, which gives no log-probabilities in a stream with tools.
        is_awaited = prompt.call.on_text and not (prompt.capture.logprobs and prompt.settings.tools)
        self.streamed = bool(prompt.on_text or prompt.watch or is_awaited)
        self.own_limit: int | None = None  # of a LangChain model, which holds where the prompt has none
        self.limit_is_ours = bool(prompt.settings.max_tokens) and "max_tokens" in prompt.defaults
        self.finish: str | None = None
        self.usage: Usage | None = None  # the provider's own
        self.extras = Extras()
        self._version = ""
        self.logprobs: list[Any] = []  # entries in OpenAI's form
        self.calls = ToolCalls()
        self.state: dict[str, Any] = {}
        self.thinking = ""  # what came in fields of its own
        self.refusal = ""
        self.items: list[Any] = []  # of a Responses stream: the output items that it has finished
        self.has_deltas = False  # and whether their text has come already
        self.sent: float | None = None  # when the request went out, by time.monotonic
        self.heard = False  # the server sent its headers
        self.ended = False  # the stream said that it was done
        self.is_whole = False  # it was read to its end
        self.free = False  # known not to be billed
        self.released = False  # text has been passed on, after which nothing may be retried
        self._watch = prompt.watch
        asked = "".join(m.text for m in prompt.messages if m.role in ("system", "user"))
        self._marks = marks_for(asked)
        self._may_echo_mark = "/think" in asked  # if so, the reply says nothing of the model's habits
        self._splitter = ThinkingSplitter(self._marks, opened=habits.starts_inside_thinking)
        self._content = ""  # as it came, with any thinking in it
        self._text = ""
        self._half = ""  # an emoji can arrive as two JSON escapes in two events
        self._is_wanted = True
        # Only the end of a reply shows that it began with thinking, or that its prompt was cut.
        self._may_be_cut = bool(prompt.on_text) and habits.may_cut(prompt)
        self._is_held = self._may_be_cut or habits.may_start_inside_thinking()
        self._unsent: list[str] = []
        self._has_sent = False

    @property
    def limit(self) -> int:
        """0 if there is none."""
        return self.prompt.settings.max_tokens or self.own_limit or 0

    def limit_to(self, tokens: int, *, is_ours: bool) -> None:
        """A cap rests on this limit, so it is no default that could be left out."""
        settings = replace(self.prompt.settings, max_tokens=tokens)
        self.prompt = replace(self.prompt, settings=settings, defaults=self.prompt.defaults - {"max_tokens"})
        self.limit_is_ours = is_ours

    def abandon(self) -> None:
        """Nobody waits for it any more. It is read on for its usage alone."""
        self._is_wanted, self._watch = False, None

    @property
    def has_final_usage(self) -> bool:
        """A running total says nothing of what a broken stream went on to use."""
        if self.usage is None or (self.has_output and not self.usage.output_tokens):
            return False
        return self.is_whole or bool(self.finish and self.finish != "stopped")

    @property
    def has_output(self) -> bool:
        return bool(self._content or self.thinking or self.refusal or self.calls)

    def count(self, block: Any) -> None:
        """Servers that report usage on every chunk give running totals, so the last one wins."""
        if usage := read_usage(block):
            self.usage = usage if usage.input_tokens else replace(usage, input_tokens=estimate_input(self.prompt))
            heard, spoken = read_audio(block)
            self.extras = self.extras._replace(audio_read=heard, audio_written=spoken)

    def served_at(self, tier: object) -> None:
        if tier and tier != "default":
            self.extras = self.extras._replace(tier=tier)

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
        if text and self.prompt.on_text:
            self._unsent.append(text)
            has_thought_apart = self.thinking or self._text != self._content
            if not self._is_held or (has_thought_apart and not self._may_be_cut):
                self._send()

    def _send(self) -> None:
        pieces, self._unsent = self._unsent, []
        for text in pieces:
            if self._is_wanted and self.prompt.on_text and (self.released or text.strip()):  # a blank can give way
                self.released = self._has_sent = True
                self.prompt.on_text(text)

    async def stopped(self) -> bool:
        """Show the answer to the prompt's watcher, once it is long enough. True if no more is to be read."""
        if not self._is_wanted and len(self._content) + len(self.thinking) > _LONGEST_TOKEN * self.limit:
            self.finish = "stopped"  # its server ignores the limit
            return True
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
        if await watch(start):
            return False
        if self.prompt.cap:  # only its usage shows how much the model thought before it wrote
            self.abandon()
            return False
        self.finish = "stopped"
        return True

    def generation(self) -> Generation:
        """The finished answer. Raises where it is not whole, or answers only a part of the prompt."""
        self.is_whole = self.finish != "stopped"
        is_at_limit = self.usage and 0 < self.limit <= self.usage.output_tokens
        said = (self.finish or ("length" if is_at_limit else "stop")).lower()
        finish = "content_filter" if self.refusal else finish_of(said) or "stop"
        if finish == "broken":
            raise RemoteError(f"{self.name} broke off its answer (finish reason '{said}'); try again", retryable=True)
        if self.usage and was_cut(self.prompt, self.usage):
            raise TooLong(f"{self.name} {self._read_too_little(self.usage)}, so its server has cut it; {_LONGER}")
        self._habits.note_read_whole(self.prompt)
        self.write("", final=True)
        inline, text = split_thinking(self._content, self._marks)
        if finish == "length" and self._habits.starts_inside_thinking and not (inline or self.released):
            inline, text = text, ""  # cut before the block that its template opened could close
        elif self._content and not self._may_echo_mark and (inline or finish not in ("stopped", "length")):
            self._habits.note_start(starts_inside(self._content, self._marks))
        if self._unsent and inline and not self._has_sent:
            self._unsent = [text]
        self._send()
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
            is_cut_by_us=finish == "length" and self.limit_is_ours,
        )
        answer = replace(answer, warnings=self._warnings(answer, said))
        if self.usage:
            self._habits.note(self.prompt, self.usage, self._seen_tokens(), self.limit_is_ours)
        return answer

    def _warnings(self, answer: Generation, said: str) -> tuple[str, ...]:
        warnings = []
        if finish_of(said) is None:
            warnings.append("gave an unknown finish reason, so its answer may not be whole")
        if not answer.text and not answer.tool_calls:
            hint = "; a reasoning model may need thinking_tokens" if answer.finish_reason == "length" else ""
            warnings.append(f"returned no text{hint}")
        if self.usage is None and self.prompt.cap:
            warnings.append("reported no usage, so the most that the call can have cost counts against the cap")
        elif self.usage is None:
            warnings.append("reported no usage, so its tokens and cost are estimates")
        elif fills_a_context(self.usage.input_tokens) and estimate_input(self.prompt) > 1.5 * self.usage.input_tokens:
            warnings.append(f"{self._read_too_little(self.usage)}, so its server may have cut it; {_LONGER}")
        if self.prompt.capture.logprobs and answer.text and not answer.tool_calls and answer.logprobs is None:
            hint = ", only values that cannot be such, as raw logits are" if self.logprobs else ""
            warnings.append(f"gave no log-probabilities{hint}")
        return tuple(f"{self.name} {warning}" for warning in warnings)

    def _read_too_little(self, usage: Usage) -> str:
        return f"read {usage.input_tokens:,} tokens of a prompt of about {estimate_input(self.prompt):,}"

    def _caller_wants_logprobs(self) -> bool:
        return bool(self.logprobs and (self.prompt.settings.extra_body or {}).get("logprobs"))

    def _entries(self, text: str) -> Sequence[Any]:
        has_thought = self.thinking or text != self._content or (self.usage and self.usage.reasoning_tokens)
        return logprobs.of_answer(self.logprobs, text) if has_thought and text.strip() else self.logprobs

    def worst_case(self) -> Usage:
        return self._habits.worst_case(self.prompt, self.limit)

    def _seen_tokens(self) -> int:
        return estimate_tokens(self._content + self.thinking + self.refusal + self.calls.text())

    def used_so_far(self) -> Usage:
        """An estimate. A model writes on until it sees that its stream is closed."""
        usage = self._estimate()
        if self.is_whole or self.finish:
            return usage
        most = max(self.worst_case().output_tokens, usage.output_tokens)
        return replace(usage, output_tokens=min(round(usage.output_tokens * _STOPPED_MARGIN), most))

    def _estimate(self) -> Usage:
        """What has come so far, and the thinking that this model usually keeps to itself."""
        hidden = self._habits.hidden_tokens if self.has_output else self._habits.hidden_tokens / 2
        written = max(self._seen_tokens(), len(self.logprobs)) + round(hidden)
        if self.prompt.settings.max_tokens:
            written = min(written, self.worst_case().output_tokens)
        thought = min(round(hidden) + estimate_tokens(self.thinking + self._splitter.thinking), written)
        read = self._habits.input_tokens(self.prompt)
        return Usage(read, written, int(read * self._habits.cached_share), reasoning_tokens=thought)
