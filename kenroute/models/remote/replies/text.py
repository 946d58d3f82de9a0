"""A reply's text as it arrives: parted from its thinking, and passed on once it is known to be answer."""

from kenroute.messages.thinking import ThinkingSplitter, marks_for, split_thinking, starts_inside
from kenroute.models.backend import Prompt
from kenroute.models.remote.habits import Habits
from kenroute.textfiles import whole


class ArrivingText:
    """Only a reply's end shows that it began with thinking, or that its prompt was cut, so it may be held."""

    def __init__(self, prompt: Prompt, habits: Habits, may_be_cut: bool) -> None:
        self.content = ""  # as it came, with any thinking in it
        self.answer = ""
        self.on_text = prompt.on_text
        self.has_sent = False
        self._habits = habits
        self._may_be_cut = may_be_cut
        self._may_be_thinking = habits.may_start_inside_thinking()
        self._may_echo = any("/think" in m.text for m in prompt.messages if m.role != "assistant")
        self._marks = marks_for("".join(m.text for m in prompt.messages if m.role in ("system", "user")))
        self.splitter = ThinkingSplitter(self._marks, opened=habits.starts_inside_thinking)
        self._half = ""  # an emoji can arrive as two JSON escapes in two events
        self._unsent: list[str] = []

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
        if text and self.on_text:
            self._unsent.append(text)
            is_unsure = self._may_be_thinking and not has_thought and self.answer == self.content
            if not (is_unsure or self._may_be_cut):
                self._send()

    def finish(self, reason: str) -> tuple[str, str]:
        """(thinking, answer). What was held is passed on."""
        self.write("", final=True)
        thinking, answer = split_thinking(self.content, self._marks)
        is_telling = self.content and (thinking or reason not in ("stopped", "length"))
        if reason == "length" and self._habits.starts_inside_thinking and not (thinking or self.has_sent):
            thinking, answer = answer, ""  # cut before the block that its template opened could close
        elif is_telling and not self._may_echo:  # a mark that is only echoed says nothing of the model
            self._habits.note_start(starts_inside(self.content, self._marks))
        if thinking and not self.has_sent:
            self._unsent = [answer]
        self._send()
        return thinking, answer

    def _send(self) -> None:
        pieces, self._unsent = self._unsent, []
        for text in pieces:
            if self.on_text and (self.has_sent or text.strip()):  # a blank answer can still give way
                self.has_sent = True
                self.on_text(text)
