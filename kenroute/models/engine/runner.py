"""One forward call over pieces of many sequences, and the plain way to make it: transformers' own, one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from kenroute.models.engine.lens import Lens


@dataclass(frozen=True)
class Span:
    """Positions of a sequence whose hidden states are wanted."""

    start: int
    stop: int
    layers: tuple[int, ...] | None = None  # numbered as in `Lens`; None for all depth + 2
    # If set, it gets each layer's attention weights [heads, positions, keys] and the first position, and the span
    # yields its results stacked over layers in place of states.
    attention: Callable[[Tensor, int], Tensor] | None = None


class Trail(Protocol):
    """The cache of one sequence."""

    length: int

    def grow(self, count: int) -> None: ...

    def fork(self, length: int) -> "Trail":
        """A new sequence that starts with this one's first tokens, if the runner can branch."""


@dataclass
class Piece:
    """The next tokens of a sequence. Making one claims its place in the trail; running it fills the outputs."""

    trail: Trail
    tokens: Sequence[int]
    spans: Sequence[Span] = ()
    wants_logits: bool = False
    start: int = field(init=False)
    kept: list[Tensor] = field(init=False)  # by span: [positions, layers, hidden]
    logits: Tensor = field(init=False)  # [vocabulary], after the last token

    def __post_init__(self) -> None:
        self.start = self.trail.length
        self.trail.grow(len(self.tokens))


class PlainTrail:
    def __init__(self) -> None:
        self.length = 0
        self.cache: dict[str, Any] = {}

    def grow(self, count: int) -> None:
        self.length += count

    def fork(self, length: int) -> "PlainTrail":
        raise NotImplementedError("transformers' caches cannot all be cropped, so the plain runner reads each anew")


class PlainRunner:
    """Correct for any model that passes the lens check, whatever its cache holds."""

    can_branch = False

    def __init__(self, model: Any, lens: Lens) -> None:
        self.model, self.lens = model, lens
        self.device = model.device

    def new_trail(self) -> Trail:
        return PlainTrail()

    def rest(self) -> None:
        """Called when no job is left."""

    def run(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            assert isinstance(piece.trail, PlainTrail)
            output = self._forward([piece], use_cache=True, **piece.trail.cache)
            piece.trail.cache = {name: output[name] for name in ("cache", "cache_params") if name in output}

    def _forward(self, pieces: Sequence[Piece], **arguments: Any) -> Any:
        """Run the pieces as one row, and keep only the states and logits that they ask for."""
        depth = self.lens.depth
        spans = [span for piece in pieces for span in piece.spans if span.attention is None]
        wanted = {layer for span in spans for layer in span.layers or range(depth + 2)}
        inner = sorted(layer for layer in wanted if layer < depth)
        raw: list[Tensor] = []
        ids = torch.tensor([[token for piece in pieces for token in piece.tokens]], device=self.device)
        with self.lens.norm.register_forward_pre_hook(lambda _, inputs: raw.append(inputs[0])):
            output = self.model.base_model(input_ids=ids, output_hidden_states=inner or False, **arguments)
        final = output.last_hidden_state[0]
        states = {layer: output.hidden_states[layer] for layer in inner}  # each [1, tokens, hidden]
        states |= {depth: output.last_hidden_state, depth + 1: raw[-1]}

        rows: dict[tuple[int, ...], list[int]] = {}  # by set of layers, so that a batch is gathered at once
        homes: dict[tuple[int, ...], list[tuple[Piece, int, int]]] = {}
        last, offset = [], 0
        for piece in pieces:
            piece.kept = [final.new_empty(0)] * len(piece.spans)
            for number, span in enumerate(piece.spans):
                if span.attention is None:
                    layers = span.layers or tuple(range(depth + 2))
                    rows.setdefault(layers, []).extend(offset - piece.start + p for p in range(span.start, span.stop))
                    homes.setdefault(layers, []).append((piece, number, span.stop - span.start))
            offset += len(piece.tokens)
            last += [offset - 1] * piece.wants_logits
        for layers, picked in rows.items():
            chosen = [states[layer].to(final.device) for layer in layers]
            if picked != list(range(offset)):  # a decoding step wants every row
                index = torch.tensor(picked, device=final.device)
                chosen = [state.index_select(1, index) for state in chosen]
            block = torch.stack(chosen, dim=2)[0]
            parts = block.split([size for _, _, size in homes[layers]])
            for (piece, number, _), part in zip(homes[layers], parts, strict=True):
                piece.kept[number] = part.clone() if len(parts) > 1 else part  # a view would pin the whole batch
        if last:
            logits = self.lens.logits(final[last]).cpu()  # the step's one wait for the device
            for piece, row in zip((p for p in pieces if p.wants_logits), logits, strict=True):
                piece.logits = row
        return output
