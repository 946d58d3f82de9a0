"""A cross-encoder that says whether a text answers a question."""

from collections.abc import Sequence

import numpy as np
from transformers import AutoModelForSequenceClassification

from kenroute.errors import ModelError
from kenroute.models.encoders.encoder import TokenRow
from kenroute.models.encoders.headed import HeadedEncoder
from kenroute.signals.encoders import RankerSpec


class Reranker(HeadedEncoder):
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
