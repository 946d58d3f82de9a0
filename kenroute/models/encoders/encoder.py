"""What every small encoder shares: a plain tokenizer, and running rows of like length in padded batches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from kenroute.errors import ModelError
from kenroute.models.loading import compute
from kenroute.models.loading.hub import commit_of, fetch

_BATCH_TOKENS = 1024  # padded, in one call; few enough that decoding on the same thread hardly waits


class TokenRow(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int] = ()  # which of a pair's two texts each token is in


class Encoder:
    """Safe to share between threads: the tokenizer's settings never change, and one thread runs the model.

    It imports torch only to run, since cutting documents into passages takes just the tokenizer.
    """

    model: Any = None
    parameters = 0
    pad = 0

    def __init__(self, name: str, revision: str | None, device: str = "cpu") -> None:
        self.name, self.device = name, device
        self.folder = fetch(name, revision)
        self.revision = commit_of(self.folder)

    def use_tokenizer(self, tokenizer: Any) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # "[SEP]" in anyone's text stays text
        self.tokenizer = tokenizer

    def tflop(self, tokens: int) -> float:
        return 2 * self.parameters * tokens / 1e12

    def pieces(self, text: str) -> Any:
        """The text's tokens and their offsets, with no special ones around them."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def in_batches(self, work: Callable[[list[Any]], Any], rows: Sequence[Any]) -> list[Any]:
        """Each row's entry of `work(batch)`, in the rows' order. A batch has rows with like counts of `ids`."""
        import torch

        found: dict[int, Any] = {}
        order = sorted(range(len(rows)), key=lambda number: -len(rows[number].ids))
        while len(found) < len(rows):
            size = max(_BATCH_TOKENS // len(rows[order[len(found)]].ids), 1)
            batch = order[len(found) : len(found) + size]
            running = partial(torch.inference_mode()(work), [rows[number] for number in batch])
            try:
                found.update(zip(batch, compute.run(running, self.device), strict=True))
            except (RuntimeError, IndexError, MemoryError) as error:
                raise ModelError(
                    f"model '{self.name}' failed to run: {error!r}. Free memory or choose another"
                ) from error
        return [found[number] for number in range(len(rows))]

    def inputs(self, rows: Sequence[TokenRow]) -> dict[str, Any]:
        inputs = {
            "input_ids": self._padded([row.ids for row in rows], self.pad),
            "attention_mask": self._padded([[1] * len(row.ids) for row in rows], 0),
        }
        if rows[0].types and getattr(self.model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = self._padded([row.types for row in rows], 0)
        return inputs

    def _padded(self, rows: Sequence[Sequence[int]], filler: int) -> Any:
        import torch

        width = max(map(len, rows))
        return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows], device=self.device)
