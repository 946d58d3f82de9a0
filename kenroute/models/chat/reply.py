"""A local model's text as it arrives, split into thinking, what the caller sees, and tool calls."""

from collections.abc import Callable

from kenroute.messages.queries import Settings
from kenroute.messages.thinking import ThinkingSplitter, marks_for
from kenroute.models.chat.stops import StopText
from kenroute.models.chat.tools import OPENING, offered, parse_calls
from kenroute.records import ToolCall


class ReplyText:
    def __init__(self, settings: Settings, prompt_text: str, on_text: Callable[[str], None] | None) -> None:
        self._splitter = ThinkingSplitter(marks_for(prompt_text))
        self._may_call = bool(offered(settings))
        self._shown = StopText((*settings.stop, OPENING) if self._may_call else settings.stop, on_text)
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
        if not self._shown.stopped:
            self._shown.add(more, last=last)

    @property
    def text(self) -> str:
        return self._shown.text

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
        return self._shown.stopped and not self.is_calling

    def calls(self) -> tuple[ToolCall, ...]:
        return parse_calls(self._answer) if self.is_calling else ()
