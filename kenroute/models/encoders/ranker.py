"""A cross-encoder that says whether a text answers a question."""

from collections.abc import Sequence

import numpy as np
from transformers import AutoModelForSequenceClassification

from kenroute.errors import ModelError
from kenroute.models.encoders.encoder import Row
from kenroute.models.encoders.headed import HeadedEncoder
from kenroute.signals.methods.support import RankerSpec


class Ranker(HeadedEncoder):
    def __init__(self, spec: RankerSpec) -> None:
        super().__init__(spec, AutoModelForSequenceClassification, "relevance model")
        if (classes := self.model.config.num_labels) != 1:
            raise ModelError(f"'{spec.hf}' has {classes} classes; `relevance` takes a reranker, which has one output")

    def rows(self, question: str, text: str) -> list[Row]:
        """The end of the question before each part of the text that fits the model."""
        question = self.tail(question, self.window // 4)
        asked, read = (self.tokenizer.encode(one, add_special_tokens=False) for one in (question, text))
        read.truncate(self.window - len(asked) - self.tokenizer.num_special_tokens_to_add(is_pair=True))
        first = self.tokenizer.post_process(asked, read)
        return [Row(part.ids, part.type_ids) for part in (first, *first.overflowing)]

    def relevance(self, rows: Sequence[Row]) -> np.ndarray:
        """From 0 to 1, for each row."""
        return np.array(self.in_batches(self._probabilities, rows), float)

    def _probabilities(self, rows: Sequence[Row]) -> np.ndarray:
        return self.model(**self.inputs(rows)).logits[:, 0].sigmoid().cpu().numpy()
