"""A cross-encoder that says whether a text answers a question."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from tokenizers import Encoding
from transformers import AutoModelForSequenceClassification

from kenroute.errors import ModelError
from kenroute.models.encoders.encoder import Encoder, batches
from kenroute.signals.methods.support import RankerSpec


class Ranker(Encoder):
    def __init__(self, spec: RankerSpec) -> None:
        super().__init__(spec, AutoModelForSequenceClassification, "relevance model")
        if (classes := self.model.config.num_labels) != 1:
            raise ModelError(f"'{spec.hf}' has {classes} classes; `relevance` takes a reranker, which has one output")

    def rows(self, question: str, text: str) -> list[Encoding]:
        """The end of the question before each part of the text that fits the model."""
        question = self.tail(question, self.window // 4)
        asked, read = (self.tokenizer.encode(one, add_special_tokens=False) for one in (question, text))
        read.truncate(self.window - len(asked) - self.tokenizer.num_special_tokens_to_add(is_pair=True))
        first = self.tokenizer.post_process(asked, read)
        return [first, *first.overflowing]

    def relevance(self, rows: Sequence[Encoding]) -> np.ndarray:
        """From 0 to 1, for each row."""
        found = np.zeros(len(rows))
        for batch in batches([len(row) for row in rows]):
            found[batch] = self.run(partial(self._probabilities, [rows[i] for i in batch]))
        return found

    def _probabilities(self, rows: Sequence[Encoding]) -> np.ndarray:
        inputs = self.inputs([row.ids for row in rows])
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = self.padded([row.type_ids for row in rows], 0)
        return self.model(**inputs).logits[:, 0].sigmoid().cpu().numpy()
