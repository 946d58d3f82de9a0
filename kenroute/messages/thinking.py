"""Telling a model's thinking from its answer, where both come in one text."""

import re
from collections.abc import Mapping

# Each opening mark, and the mark that ends it.
MARKS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_OPENED_BY_TEMPLATE = "</think>"  # some chat templates end the prompt with <think>, so the reply only closes it
_JSON_START = re.compile(r'\s*[{[]\s*[{["]')


def marks_for(prompt: str) -> Mapping[str, str]:
    """A caller whose prompt names a tag such as <reasoning> has asked for it, so it belongs to the answer."""
    return {opening: end for opening, end in MARKS.items() if opening == "<think>" or opening not in prompt}


def split_thinking(text: str, marks: Mapping[str, str] = MARKS) -> tuple[str, str]:
    """(thinking, answer). A block that is never closed is all thinking."""
    splitter = ThinkingSplitter(marks, opened=starts_inside(text, marks))
    answer = splitter.feed(text) + splitter.finish()
    return splitter.thinking, answer


def starts_inside(text: str, marks: Mapping[str, str] = MARKS) -> bool:
    """Whether the text closes a block that it did not open.

    A mark closes nothing in quotes, in code, in JSON, or as a word in a sentence.
    """
    before, end, after = text.partition(_OPENED_BY_TEMPLATE)
    if not end or any(opening in before for opening in marks):
        return False
    is_quoted = before.endswith(("`", '"', "'")) or after.startswith(("`", '"', "'", ")", ",", "."))
    is_in_code = before.count("```") % 2 == 1 or bool(_JSON_START.match(before))
    is_a_word = before.endswith(" ") and not before.rstrip().endswith((".", "?", "!")) and not after.startswith("\n")
    return not (is_quoted or is_in_code or is_a_word)


class ThinkingSplitter:
    """For a stream. Only blocks at the start are thinking; `opened` says that the text may begin inside one."""

    def __init__(self, marks: Mapping[str, str] = MARKS, *, opened: bool = False) -> None:
        self._marks, self._opened = marks, opened
        self._end = _OPENED_BY_TEMPLATE if opened else None
        self._blocks: list[str] = []
        self._held = ""
        self._answering = False

    @property
    def thinking(self) -> str:
        blocks = [*self._blocks, self._held] if self._end else self._blocks
        return "\n\n".join(block.strip() for block in blocks if block.strip())

    def feed(self, text: str) -> str:
        """The part of the text that is now known to be answer."""
        if self._answering:
            return text
        searched = len(self._held)
        self._held += text
        while True:
            if self._end:
                at = self._held.find(self._end, max(searched - len(self._end), 0))
                if at < 0:
                    return ""
                self._blocks.append(self._held[:at].lstrip().removeprefix("<think>"))
                self._held, self._end, self._opened, searched = self._held[at + len(self._end) :], None, False, 0
            start = self._held.lstrip()
            opening = next((mark for mark in self._marks if start.startswith(mark)), None)
            if opening:
                self._held, self._end, searched = start[len(opening) :], self._marks[opening], 0
            elif any(mark.startswith(start) for mark in self._marks):
                return ""
            else:
                return self.finish()

    def finish(self) -> str:
        """The answer's text that was still held back."""
        if self._end and not self._opened:
            return ""
        held, self._held, self._end, self._answering = self._held, "", None, True
        return held.lstrip() if self._blocks else held
