"""A local model's text as it arrives, split into thinking, what the caller sees, and tool calls."""

from collections.abc import Callable, Sequence

from kenroute.messages.queries import Settings
from kenroute.messages.thinking import ThinkingSplitter, marks_for
from kenroute.models.chat.tools import OPENING, offered, parse_calls
from kenroute.records import ToolCall


class StopText:
    """An answer's text so far. It releases only what no later token can turn into a stop string."""

    def __init__(self, stop: Sequence[str], on_text: Callable[[str], None] | None = None) -> None:
        self._stop, self._on_text = stop, on_text
        self._released = 0
        self.text = ""
        self.stopped = False

    def add(self, more: str, *, last: bool = False) -> None:
        self.text += more
        found = [at for word in self._stop if (at := self.text.find(word, self._released)) >= 0]
        if found:
            self.text, self.stopped = self.text[: min(found)], True
        safe = len(self.text)
        if not (last or self.stopped):
            # The longest ending that a stop string starts with.
            lengths = (n for word in self._stop for n in range(1, len(word)) if self.text.endswith(word[:n]))
            safe -= max(lengths, default=0)
        if safe > self._released:
            if self._on_text:
                self._on_text(self.text[self._released : safe])
            self._released = safe


class ReplyText(StopText):
    """Its `text` is what the caller sees."""

    def __init__(self, settings: Settings, prompt_text: str, on_text: Callable[[str], None] | None) -> None:
        self._splitter = ThinkingSplitter(marks_for(prompt_text))
        self._may_call = bool(offered(settings))
        super().__init__((*settings.stop, OPENING) if self._may_call else settings.stop, on_text)
        self._answer = ""  # calls included
        self._is_new = True

    def add(self, more: str, *, last: bool = False) -> None:
        if self._is_new and more:
            # A word's token often carries the space before it, which an answer has no use for.
            more, self._is_new = more.removeprefix(" "), False
        more = self._splitter.feed(more)
        if last:
            more += self._splitter.finish()
        self._answer += more
        if not self.stopped:
            super().add(more, last=last)

    @property
    def thinking(self) -> str:
        return self._splitter.thinking

    @property
    def has_begun(self) -> bool:
        """Whether any thinking is over."""
        return bool(self._answer)

    @property
    def is_calling(self) -> bool:
        return self._may_call and self._answer.startswith(OPENING, len(self.text))

    @property
    def met_stop(self) -> bool:
        """A stop string does not end a call, whose arguments may hold it."""
        return self.stopped and not self.is_calling

    def calls(self) -> tuple[ToolCall, ...]:
        return parse_calls(self._answer) if self.is_calling else ()
