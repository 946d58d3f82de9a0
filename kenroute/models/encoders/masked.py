"""A masked language model as a denoiser: it fills an answer's masked positions, in any order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoModelForMaskedLM

from kenroute.errors import TooLong
from kenroute.models.encoders.encoder import TokenRow
from kenroute.models.encoders.headed import HeadedEncoder
from kenroute.signals.encoders import MASK, EncoderSpec, unmarked
from kenroute.signals.studied.steering import Filling


@dataclass(frozen=True)
class Fill:
    """A request. The reply is [positions, vocabulary] of logits."""

    ids: tuple[int, ...]
    positions: tuple[int, ...]


class MaskedModel(HeadedEncoder):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec, AutoModelForMaskedLM, "masked language model")
        self.parameters += self.model.get_output_embeddings().weight.numel()
        example = self.tokenizer.encode("a")
        text = [at for at, side in enumerate(example.sequence_ids) if side is not None]
        self._opening, self._closing = example.ids[: text[0]], example.ids[text[-1] + 1 :]

    def frame(self, before: str, after: str, length: int) -> tuple[list[int], list[int]]:
        """The ids on either side of an answer of `length` tokens."""
        if len(before) <= 32 * self.window:
            left, right = self._opening + self.encode(before.rstrip()), self.encode(after) + self._closing
            if len(left) + length + len(right) <= self.window:
                return left, right
        raise TooLong(f"the question and answer do not fit the {self.window} tokens that {self.name} reads; shorten it")

    def text(self, filling: Filling) -> str:
        ids = [self.mask if token is None else token for token in filling]
        text = unmarked(self.tokenizer.decode(ids, skip_special_tokens=False))
        return text.replace(self._control[self.mask], MASK).strip()

    def fill(self, requests: Sequence[Fill]) -> list[np.ndarray]:
        return self.in_batches(self._logits, requests)

    def _logits(self, requests: Sequence[Fill]) -> list[np.ndarray]:
        logits = self.model(**self.inputs([TokenRow(request.ids) for request in requests])).logits
        found = []
        for row, request in zip(logits, requests, strict=True):
            picked = row[list(request.positions), : self.tokenizer.get_vocab_size()]
            picked[:, self.special] = -torch.inf
            found.append(picked.cpu().numpy())
        return found
