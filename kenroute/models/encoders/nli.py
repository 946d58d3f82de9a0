"""An NLI cross-encoder that also reads cut and masked text, and the file that holds its tuning for those."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from kenroute.errors import ModelError, SignalError
from kenroute.models.encoders.deberta import QuickDeberta, quick_deberta
from kenroute.models.encoders.encoder import TokenRow
from kenroute.models.encoders.headed import HeadedEncoder
from kenroute.models.torch.half import store_half_table, store_halves
from kenroute.signals.encoders import MASK, TRUNC, NliSpec, Pair, Precision
from kenroute.storage import replacing

FORMAT, VERSION = "kenroute.nli_tuning", 1
MARKERS = {"trunc": TRUNC, "mask": MASK}
_CLOSE_CALL = 0.2  # between the two likeliest classes; bfloat16 moves a probability by far less


class MarkedEmbedding(nn.Module):
    """The model's table with one more row, for the marker that is tuned."""

    def __init__(self, table: nn.Embedding, start: int) -> None:
        super().__init__()
        self.table, self.marker = table, nn.Parameter(table.weight[start].clone(), requires_grad=False)

    def forward(self, ids: Tensor) -> Tensor:
        marked = ids == self.table.num_embeddings
        return torch.where(marked[..., None], self.marker, self.table(ids.masked_fill(marked, 0)))


class Nli(HeadedEncoder):
    def __init__(self, spec: NliSpec) -> None:
        super().__init__(spec, AutoModelForSequenceClassification, "NLI model")
        labels = [self.model.config.id2label[number].lower() for number in range(self.model.config.num_labels)]
        if "entailment" not in labels:
            raise ModelError(f"'{spec.hf}' has the classes {labels}, and none is 'entailment'; choose an NLI model")
        self.labels = sorted(labels, key=lambda label: label != "entailment")
        self._order = [labels.index(label) for label in self.labels]
        # An untuned model has never seen [TRUNC], so it gets the bare prefix.
        self._marker_ids = {TRUNC: [], MASK: [self.mask]}
        self.marker: str | None = None
        example = self.tokenizer.encode("a", "b")
        # For each run of a pair's tokens: which text it is, or None for special ones, its type and its tokens.
        self._layout = []
        tokens = zip(example.sequence_ids, example.type_ids, example.ids, strict=True)
        for (side, kind), run in groupby(tokens, key=lambda token: token[:2]):
            self._layout.append((side, kind, [token for _, _, token in run]))
        self.room = self.window - example.sequence_ids.count(None)  # for the two texts
        self._probe = torch.tensor([example.ids], device=spec.device)
        self._quick = quick_deberta(self.model, self.window, self._probe)
        if spec.tuning:
            self._load_tuning(spec.tuning)

    def add_marker(self, marker: str) -> None:
        """Give this marker a row of its own, which starts as the mask token's."""
        table = self.model.get_input_embeddings()
        self.model.set_input_embeddings(MarkedEmbedding(table, self.mask))
        self.marker, self._marker_ids[MARKERS[marker]] = marker, [table.num_embeddings]

    def tunable(self) -> dict[str, nn.Parameter]:
        """The marker's row, the pooler and the head."""
        backbone = self.model.base_model_prefix + "."
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if not name.startswith(backbone) or ".pooler." in name or name.endswith(".marker")
        }

    def split(self, text: str, tokens: int) -> list[str]:
        """The text in half-overlapping pieces of about this many tokens."""
        offsets = self.pieces(text).offsets
        if len(offsets) <= tokens:
            return [text]
        starts = range(0, len(offsets) - tokens // 2, tokens // 2)
        return [text[offsets[at][0] : offsets[min(at + tokens, len(offsets)) - 1][1]] for at in starts]

    def row(self, pair: Pair) -> TokenRow:
        ids: list[int] = []
        types = []
        for side, kind, special in self._layout:
            part = special if side is None else self._marked_ids(pair[side])
            ids += part
            types += [kind] * len(part)
        if len(ids) > self.window:
            raise SignalError(
                f"two texts to compare have {len(ids):,} tokens, and {self.name} reads {self.window}; "
                "lower the signal's max_tokens"
            )
        return TokenRow(ids, types)

    def logits(self, rows: Sequence[TokenRow], *, rough: bool = False) -> Tensor:
        """[rows, classes], in the order of `labels`."""
        inputs = self.inputs(rows)
        if rough and self._rough:
            # A bfloat16 kernel is compiled for each new shape, so there should be few shapes.
            width = inputs["input_ids"].shape[1]
            spare = min(-width % 8, self.window - width)
            inputs = {name: nn.functional.pad(values, (0, spare)) for name, values in inputs.items()}
            return self._rough(**inputs)[:, self._order]
        return (self._quick(**inputs) if self._quick else self.model(**inputs).logits)[:, self._order]

    def judge(self, rows: Sequence[TokenRow], precision: Precision = "exact") -> np.ndarray:
        """[rows, classes] of probabilities, with entailment first."""
        judged = self.in_batches(lambda batch: self.logits(batch, rough=precision != "exact").softmax(1).tolist(), rows)
        found = np.reshape(judged, (len(rows), len(self.labels)))
        if precision == "class" and len(rows) and self._rough:
            ranked = np.sort(found, axis=1)
            close = np.flatnonzero(ranked[:, -1] - ranked[:, -2] < _CLOSE_CALL)
            found[close] = self.judge([rows[i] for i in close.tolist()])
        return found

    def save_tuning(self, path: Path) -> None:
        described = {
            "version": VERSION,
            "model": Path(self.name).name,
            "revision": self.revision,
            "marker": self.marker,
        }
        arrays = {name: parameter.detach().cpu() for name, parameter in self.tunable().items()}
        with replacing(path) as file:
            file.write(save(arrays, metadata={FORMAT: json.dumps(described)}))

    def _load_tuning(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                described = json.loads(file.metadata()[FORMAT])
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if (version := described["version"]) != VERSION:
                raise ModelError(f"{path} has format version {version}, and this kenroute reads {VERSION}; upgrade it")
            revisions = {described["revision"], self.revision} - {None}
            if described["model"] != Path(self.name).name or len(revisions) > 1:
                made_for = described["model"] + f" at {described['revision']}" * (len(revisions) > 1)
                raise ModelError(f"{path} was tuned for {made_for}, not this {self.name}; name that model in `nli`")
            self.add_marker(described["marker"])
            for name, parameter in self.tunable().items():
                parameter.copy_(arrays[name].view_as(parameter))
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise ModelError(f"{path} is missing, damaged or not an NLI tuning ({error}); tune again") from None

    def _marked_ids(self, text: str) -> list[int]:
        ids = []
        for part in re.split(f"([{TRUNC}{MASK}])", text):
            ids += self._marker_ids[part] if part in self._marker_ids else self.encode(part.rstrip())
        return ids

    @cached_property
    def _rough(self) -> QuickDeberta | None:
        """The model in bfloat16, on a processor that multiplies those in hardware. Elsewhere it would be slower."""
        native = self.device == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
        return quick_deberta(self.model, self.window, self._probe, torch.bfloat16) if native else None


def serving_nli(spec: NliSpec) -> Nli:
    """With the faster linear layers, through which no gradient flows."""
    nli = Nli(spec)
    store_half_table(nli.model.get_input_embeddings())
    if not (nli._rough or nli._quick):  # which makes the bfloat16 copy now, and not during a query
        store_halves(nli.model.base_model)
    return nli
