"""Ending an answer at a stop string, while it streams."""

from collections.abc import Callable, Sequence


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
            safe -= self._unfinished()
        if safe > self._released:
            if self._on_text:
                self._on_text(self.text[self._released : safe])
            self._released = safe

    def _unfinished(self) -> int:
        """The length of the longest ending that a stop string starts with."""
        lengths = (n for word in self._stop for n in range(1, len(word)) if self.text.endswith(word[:n]))
        return max(lengths, default=0)
