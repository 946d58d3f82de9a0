"""What the NLI model and the masked language model share: loading, and running rows in padded batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoTokenizer

from kenroute.errors import ModelError
from kenroute.models.runtime import compute
from kenroute.models.runtime.hub import commit_of, fetch, load_pretrained
from kenroute.models.runtime.weights import count_parameters, free_memory
from kenroute.signals.methods.support import EncoderSpec

T = TypeVar("T")
_BATCH_TOKENS = 1024  # padded, in one call; few enough that decoding on the same thread hardly waits


class Encoder:
    """Safe to share between threads: the tokenizer's settings never change, and one thread runs the model."""

    def __init__(self, spec: EncoderSpec, auto_class: Any, role: str) -> None:
        self.name, self.device = spec.hf, spec.device
        if spec.device.startswith("cuda") and not torch.cuda.is_available():
            raise ModelError(f"{role} '{spec.hf}' asks for {spec.device}, but torch finds no GPU; set device: cpu")
        folder = fetch(spec.hf, spec.pinned)
        self.revision = commit_of(folder)
        if (needed := 4 * count_parameters(spec.hf, folder)) > free_memory(spec.device):
            raise ModelError(f"{role} '{spec.hf}' needs {needed / 1e9:.1f} GB; free memory or use a smaller one")
        try:
            words = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.tokenizer = Tokenizer.from_str(words.backend_tokenizer.to_str())
        except Exception as error:  # a damaged file can raise anything
            raise ModelError(f"cannot read the tokenizer of {role} '{spec.hf}': {error}. Fetch it again") from error
        model = load_pretrained(auto_class, spec.hf, folder, dtype=torch.float32)
        if words.mask_token_id is None:
            raise ModelError(f"the tokenizer of {role} '{spec.hf}' has no mask token; choose an encoder such as BERT")
        self.model = model.to(spec.device).eval().requires_grad_(False)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = True  # "[SEP]" in anyone's text stays text
        self.mask: int = words.mask_token_id
        self.special: list[int] = words.all_special_ids
        self._control = {i: words.convert_ids_to_tokens(i) for i in self.special if i != words.unk_token_id}
        self.pad: int = words.pad_token_id or 0
        self.window: int = min(words.model_max_length, getattr(model.config, "max_position_embeddings", 512))
        # Looking a token up is no arithmetic, and the table is most of a small encoder.
        self.parameters: int = model.num_parameters(exclude_embeddings=True)

    def encode(self, text: str) -> list[int]:
        ids = []
        for token in self.tokenizer.encode(text, add_special_tokens=False).ids:
            # A SentencePiece vocabulary lists its control tokens as ordinary pieces too.
            piece = self._control.get(token, "")
            ids += self.encode(piece[0]) + self.encode(piece[1:]) if len(piece) > 1 else [token]
        return ids

    def tail(self, text: str, tokens: int) -> str:
        """The end of a text, in about this many tokens."""
        text = text[-16 * tokens :]
        offsets = self.tokenizer.encode(text, add_special_tokens=False).offsets
        return text[offsets[-tokens][0] :] if len(offsets) > tokens else text

    def run(self, work: Callable[[], T]) -> T:
        try:
            return compute.run(torch.inference_mode()(work), self.device)
        except (RuntimeError, IndexError, MemoryError) as error:
            raise ModelError(f"model '{self.name}' failed to run: {error!r}. Free memory or choose another") from error

    def tflop(self, tokens: int) -> float:
        return 2 * self.parameters * tokens / 1e12

    def padded(self, rows: Sequence[Sequence[int]], filler: int) -> Tensor:
        width = max(map(len, rows))
        return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows], device=self.device)

    def inputs(self, rows: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        return {
            "input_ids": self.padded(rows, self.pad),
            "attention_mask": self.padded([[1] * len(r) for r in rows], 0),
        }


def batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """The rows' numbers, in groups of like length."""
    batch: list[int] = []
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        if batch and (len(batch) + 1) * lengths[batch[0]] > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(number)
    if batch:
        yield batch
