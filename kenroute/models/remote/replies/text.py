"""A reply's text as it arrives: parted from its thinking, and passed on once it is known to be answer."""

from collections import deque
from collections.abc import Callable

from kenroute.messages.thinking import ThinkingSplitter, marks_for, split_thinking, starts_inside
from kenroute.messages.written_calls import sure_length
from kenroute.models.backend import Prompt
from kenroute.models.remote.habits import Habits
from kenroute.textfiles import whole


class ArrivingText:
    """Only a reply's end shows that it began with thinking, or that its prompt was cut, so it may be held."""

    def __init__(self, prompt: Prompt, habits: Habits, may_be_cut: bool, on_thought: Callable[[str], None]) -> None:
        self.content = ""  # as it came, with any thinking in it
        self.answer = ""
        self.on_text = prompt.on_text
        self.has_sent = False
        self._habits = habits
        self._may_be_cut = may_be_cut
        self._may_be_thinking = habits.may_start_inside_thinking()
        self._messages = prompt.messages
        self._marks = marks_for("".join(m.text for m in prompt.messages if m.role in ("system", "user")))
        self.splitter = ThinkingSplitter(self._marks, opened=habits.starts_inside_thinking)
        self._half = ""  # an emoji can arrive as two JSON escapes in two events
        self._on_thought, self._thought = on_thought, 0  # characters that it has had
        self._may_call = bool(prompt.settings.tools) and prompt.settings.tool_choice != "none"
        self._ends: deque[int] = deque()  # of the pieces that are held
        self._sent = 0  # characters of the answer

    def write(self, text: str, has_thought: bool = False, *, final: bool = False) -> None:
        """`has_thought` says that thinking has come in a field of its own."""
        text, self._half = self._half + text, ""
        if "\ud800" <= text[-1:] <= "\udbff" and not final:
            text, self._half = text[:-1], text[-1]
        text = whole(text)
        if text and not self.content and starts_inside(text, self._marks):
            self.splitter = ThinkingSplitter(self._marks, opened=True)
        self.content += text
        text = self.splitter.feed(text)
        if final:
            text += self.splitter.finish()
        self.answer += text
        if self.on_text:
            self._ends.append(len(self.answer))
            self._think(self.splitter.thinking)
            is_unsure = self._may_be_thinking and not has_thought and self.answer == self.content
            if text and not (is_unsure or self._may_be_cut):
                self.send(self.answer[: sure_length(self.answer)] if self._may_call else self.answer)

    def finish(self, reason: str) -> tuple[str, str]:
        """(thinking, answer). What was held is still to be sent."""
        self.write("", final=True)
        thinking, answer = split_thinking(self.content, self._marks)
        is_telling = self.content and (thinking or reason not in ("stopped", "length"))
        if reason == "length" and self._habits.starts_inside_thinking and not (thinking or self.has_sent):
            thinking, answer = answer, ""  # cut before the block that its template opened could close
        elif is_telling:
            is_inside = starts_inside(self.content, self._marks)
            may_echo = is_inside and any("/think" in m.text for m in self._messages if m.role != "assistant")
            if not may_echo:  # a mark that is only echoed says nothing of the model
                self._habits.note_start(is_inside)
        self._think(thinking)
        return thinking, answer

    def send(self, answer: str) -> None:
        """As much of it as is new."""
        while self.on_text and self._sent < len(answer):
            end = min(self._ends.popleft(), len(answer)) if self._ends else len(answer)
            text = answer[self._sent : end]
            if text and (self.has_sent or text.strip()):  # a blank answer can still give way
                self.has_sent, self._sent = True, end
                self.on_text(text)
            elif end == len(answer):
                return

    def _think(self, thinking: str) -> None:
        if self.on_text and not self.has_sent and len(thinking) > self._thought:
            self._on_thought(thinking[self._thought :])
            self._thought = len(thinking)
