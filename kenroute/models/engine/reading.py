"""Reading prompts without decoding: a trunk and its branches, in one forward call where they fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from kenroute.models.engine.chat_format import Ids, common_length
from kenroute.models.engine.runner import Piece, PlainRunner, Span, Trail
from kenroute.models.engine.scheduler import STEP_TOKENS, Steps


@dataclass(frozen=True)
class Tap:
    """A span, and what to make of it. A long span comes in parts, so that memory stays bounded."""

    span: Span
    reduce: Callable[[Tensor, int], Any] = lambda kept, start: kept  # (a part, its first position)


@dataclass(frozen=True)
class Prefix:
    ids: Ids
    trail: Trail


@dataclass(frozen=True)
class Text:
    """A sequence to read. It continues from `prefix`, or with `branch` from the first text, as far as they agree."""

    ids: Ids
    prefix: Prefix | None = None
    branch: bool = False
    taps: Sequence[Tap] = ()
    wants_logits: bool = False


@dataclass
class Readout:
    ids: Ids
    trail: Trail
    reused: int  # tokens that did not have to be computed
    tapped: list[list[Any]]  # by tap, then by part
    logits: Tensor = field(init=False)  # after the last token, if wanted


def read(runner: PlainRunner, texts: Sequence[Text]) -> Steps[list[Readout]]:
    readouts: list[Readout] = []
    pending: list[tuple[Piece, Text, Readout, list[int]]] = []

    def flush() -> Steps[None]:
        yield [piece for piece, *_ in pending]
        for piece, text, readout, taps in pending:
            for tap, span, kept in zip(taps, piece.spans, piece.kept, strict=True):
                readout.tapped[tap].append(text.taps[tap].reduce(kept, span.start))
            if piece.wants_logits:
                readout.logits = piece.logits.clone()
        pending.clear()

    for text in texts:
        base = Prefix(readouts[0].ids, readouts[0].trail) if text.branch else text.prefix
        trail = runner.new_trail()
        if base and runner.can_branch:
            first_wanted = min([len(text.ids) - 1, *(tap.span.start for tap in text.taps)])
            trail = base.trail.fork(min(common_length(base.ids, text.ids), first_wanted))
        readouts.append(readout := Readout(text.ids, trail, trail.length, [[] for _ in text.taps]))
        for start in range(trail.length, len(text.ids), STEP_TOKENS):
            if sum(len(piece.tokens) for piece, *_ in pending) >= STEP_TOKENS:
                yield from flush()
            stop = min(start + STEP_TOKENS, len(text.ids))
            spans = {
                number: replace(tap.span, start=max(tap.span.start, start), stop=min(tap.span.stop, stop))
                for number, tap in enumerate(text.taps)
                if max(tap.span.start, start) < min(tap.span.stop, stop)
            }
            wants_logits = text.wants_logits and stop == len(text.ids)
            pending.append(
                (Piece(trail, text.ids[start:stop], [*spans.values()], wants_logits), text, readout, [*spans])
            )
    yield from flush()
    return readouts
