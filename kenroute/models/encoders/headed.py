"""An encoder with a head on top, which a signal's options name: NLI, a reranker or a masked language model."""

from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from kenroute.errors import ModelError
from kenroute.models.encoders.encoder import Encoder
from kenroute.models.loading.hub import load_pretrained
from kenroute.models.torch.weights import count_parameters, free_memory
from kenroute.signals.encoders import EncoderSpec


class HeadedEncoder(Encoder):
    def __init__(self, spec: EncoderSpec, auto_class: Any, role: str) -> None:
        what = f"{role} '{spec.hf}'"
        free = free_memory(spec.device)
        super().__init__(spec.hf, spec.pinned, spec.device)
        needed = 4 * count_parameters(spec.hf, self.folder)
        if needed > free:
            raise ModelError(f"{what} needs {needed / 1e9:.1f} GB; free memory or use a smaller one")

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
