"""Choosing the next token, and turning tokens into text that is safe to show."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kenroute.queries import Settings

Pick = Callable[[Tensor, Sequence[int]], int]  # (raw logits, the tokens so far) -> the next token


def sampler(settings: Settings, seed: int) -> Pick:
    """Each row has its own generator, so its sample does not depend on its batch."""
    generator = torch.Generator().manual_seed(seed % 2**63)

    def pick(logits: Tensor, tokens: Sequence[int]) -> int:
        if tokens and (settings.frequency_penalty or settings.presence_penalty):
            counts = torch.bincount(torch.tensor(tokens), minlength=len(logits))
            logits = (
                logits - (settings.frequency_penalty or 0) * counts - (settings.presence_penalty or 0) * (counts > 0)
            )
        if not settings.temperature:
            return int(logits.numpy().argmax())
        p = ((logits - logits.max()).double() / settings.temperature).softmax(0)
        if settings.top_p is not None and settings.top_p < 1:
            ranked, order = p.sort(descending=True)
            p[order[1:][ranked.cumsum(0)[:-1] >= settings.top_p]] = 0
        return int(torch.multinomial(p, 1, generator=generator))

    return pick


class TextSoFar:
    """Ends the text at a stop string, and releases only what no later token can change."""

    def __init__(self, stop: Sequence[str], on_text: Callable[[str], None] | None) -> None:
        self._stop, self._on_text = stop, on_text
        self._released = 0
        self.text = ""
        self.stopped = False

    @property
    def watching(self) -> bool:
        return bool(self._stop or self._on_text)

    def update(self, text: str, *, last: bool) -> None:
        cut = min((at for word in self._stop if (at := text.find(word)) >= 0), default=None)
        self.text, self.stopped = text[:cut], cut is not None
        safe = len(self.text)
        if not (last or self.stopped):
            text = text.rstrip("\ufffd")  # half of a character
            held = (n for word in self._stop for n in range(1, len(word)) if text.endswith(word[:n]))
            safe = len(text) - max(held, default=0)
        if self._on_text and safe > self._released:
            self._on_text(self.text[self._released : safe])
            self._released = safe
