"""Encoders with a head on top, which a signal's options name: their base, a reranker and a masked language model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from kenroute.errors import ModelError, TooLong
from kenroute.models.encoders.encoder import Encoder, TokenRow
from kenroute.models.loading.hub import load_pretrained
from kenroute.models.loading.memory import require
from kenroute.models.torch.weights import count_parameters, free_memory
from kenroute.signals.encoders import MASK, EncoderSpec, RankerSpec, unmarked
from kenroute.signals.studied.steering import Filling


class HeadedEncoder(Encoder):
    def __init__(self, spec: EncoderSpec, auto_class: Any, role: str) -> None:
        what = f"{role} '{spec.hf}'"
        free = free_memory(spec.device)
        super().__init__(spec.hf, spec.pinned, spec.device)
        require(what, 4 * count_parameters(spec.hf, self.folder), free, "or use a smaller one")

        try:
            words = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
            self.use_tokenizer(Tokenizer.from_str(words.backend_tokenizer.to_str()))
        except Exception as error:  # a damaged file can raise anything
            raise ModelError(f"cannot read the tokenizer of {what}: {error}. Fetch it again") from error
        self.model = load_pretrained(auto_class, spec.hf, self.folder, dtype="float32").to(spec.device)
        if words.mask_token_id is None:
            raise ModelError(f"the tokenizer of {what} has no mask token; choose an encoder such as BERT")

        self.mask: int = words.mask_token_id
        self.special: list[int] = words.all_special_ids
        self._control = {i: words.convert_ids_to_tokens(i) for i in self.special if i != words.unk_token_id}
        self.pad = words.pad_token_id or 0
        self.window: int = min(words.model_max_length, getattr(self.model.config, "max_position_embeddings", 512))
        # Looking a token up is no arithmetic, and the table is most of a small encoder.
        self.parameters = self.model.num_parameters(exclude_embeddings=True)

    def encode(self, text: str) -> list[int]:
        ids = []
        for token in self.pieces(text).ids:
            # A SentencePiece vocabulary lists its control tokens as ordinary pieces too.
            piece = self._control.get(token, "")
            if len(piece) > 1:
                ids += self.encode(piece[0]) + self.encode(piece[1:])
            else:
                ids.append(token)
        return ids

    def tail(self, text: str, tokens: int) -> str:
        """The end of a text, in about this many tokens."""
        text = text[-16 * tokens :]
        offsets = self.pieces(text).offsets
        return text[offsets[-tokens][0] :] if len(offsets) > tokens else text


class Reranker(HeadedEncoder):
    """A cross-encoder that says whether a text answers a question."""

    def __init__(self, spec: RankerSpec) -> None:
        super().__init__(spec, AutoModelForSequenceClassification, "relevance model")
        if (classes := self.model.config.num_labels) != 1:
            raise ModelError(f"'{spec.hf}' has {classes} classes; `relevance` takes a reranker, which has one output")

    def rows(self, question: str, text: str) -> list[TokenRow]:
        """The end of the question before each part of the text that fits the model."""
        asked, read = self.pieces(self.tail(question, self.window // 4)), self.pieces(text)
        read.truncate(self.window - len(asked) - self.tokenizer.num_special_tokens_to_add(is_pair=True))
        first = self.tokenizer.post_process(asked, read)
        return [TokenRow(part.ids, part.type_ids) for part in (first, *first.overflowing)]

    def relevance(self, rows: Sequence[TokenRow]) -> np.ndarray:
        """From 0 to 1, for each row."""
        found = self.in_batches(lambda batch: self.model(**self.inputs(batch)).logits[:, 0].sigmoid().tolist(), rows)
        return np.array(found)


class Fill(NamedTuple):
    """A request. The reply is [positions, vocabulary] of logits."""

    ids: tuple[int, ...]
    positions: tuple[int, ...]


class MaskedModel(HeadedEncoder):
    """A denoiser: it fills an answer's masked positions, in any order."""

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
            picked[:, self.special] = -np.inf
            found.append(picked.cpu().numpy())
        return found
