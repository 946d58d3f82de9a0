"""Sentence embeddings from plain transformers, following the model's sentence-transformers settings.

The sentence-transformers library would add a quarter to a cold start, and reads "[SEP]" in a text as a control token.
"""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kenroute.errors import ModelError, TooLong
from kenroute.models.encoders.encoder import Encoder, TokenRow
from kenroute.models.loading.cache import shared
from kenroute.models.loading.hub import load_pretrained

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MAX_WINDOW = 8192
MAX_UNKNOWN = 0.5  # past this share of unknown letters, a text's vector says nothing about it
_SCRIPT_PIECES = 300  # fewer entries than this are an alphabet, not a vocabulary
_PLAIN_LAYERS = ("bert", "roberta", "xlm-roberta", "mpnet", "distilbert")  # their code never reads a layer's weight
_POOLING = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
TextKind = Literal["query", "passage"]


def load_embedder(
    name: str = DEFAULT_EMBEDDER,
    revision: str | None = None,
    query_prefix: str | None = None,
    passage_prefix: str | None = None,
) -> "Embedder":
    """The process's one copy of an embedder. Its weights load on first use. None is the model's own prefix."""
    if name == DEFAULT_EMBEDDER:
        revision = revision or DEFAULT_REVISION
    elif Path(name).is_dir():
        name = str(Path(name).resolve())
    return shared(Embedder, name, revision, query_prefix, passage_prefix)


def usual_prefixes(name: str) -> tuple[str | None, str | None]:
    """The query and passage prefixes of the families that need them and do not state them in their files."""
    if re.search(r"(?:^|[-_])e5-(?:small|base|large)(?!.*instruct)", Path(name).name.lower()):
        return "query: ", "passage: "
    return None, None


class Embedder(Encoder):
    def __init__(self, name: str, revision: str | None, query_prefix: str | None, passage_prefix: str | None) -> None:
        super().__init__(name, revision)
        try:
            self._configure({"query": query_prefix, "passage": passage_prefix})
        except ModelError:
            raise
        except Exception as error:  # tokenizers raises a bare Exception
            raise ModelError(f"cannot read the settings of embedder '{name}': {error}. Fetch it again") from error

    def count(self, texts: Sequence[str]) -> list[int]:
        return [len(encoding) for encoding in self._encode(texts)]

    def unknown_share(self, texts: Sequence[str]) -> list[float]:
        """For each text, the share of its letters and digits that are unknown tokens or in an unknown script."""
        shares = []
        for text, encoding in zip(texts, self._encode(texts), strict=True):
            lost = set[int]()  # positions in the text
            if self._unknown in (ids := encoding.ids):
                spans = (span for token, span in zip(ids, encoding.offsets, strict=True) if token == self._unknown)
                lost.update(at for span in spans for at in range(*span))
            if not text.isascii() and (scripts := self._scripts):
                lost.update(at for at, c in enumerate(text) if c.isalpha() and _script(c) not in scripts)
            letters = sum(map(str.isalnum, text)) if lost else 1
            shares.append(sum(text[at].isalnum() for at in lost) / letters if letters else 1.0)
        return shares

    @cached_property
    def _scripts(self) -> set[str] | None:
        """The scripts that a WordPiece vocabulary has words in; None for another kind of tokenizer.

        An English one also lists a few Thai, Cyrillic or Chinese characters, and spells such text without reading it.
        """
        if type(self.tokenizer.model).__name__ != "WordPiece":
            return None
        pieces = {piece.removeprefix("##") for piece in self.tokenizer.get_vocab()}
        counts = Counter(_script(piece[0]) for piece in pieces if piece[:1].isalpha())
        return {"LATIN"} | {script for script, count in counts.items() if count >= _SCRIPT_PIECES}

    def unreadable(self, what: str) -> str:
        """The warning for text that is lost as unknown tokens."""
        other = "an embedder made for that language" if self.name == MULTILINGUAL else f"--embedder {MULTILINGUAL}"
        return f"the embedder {self.name} reads much of {what} as unknown tokens; index with {other}"

    def split(self, text: str, size: int) -> list[str]:
        """The text in even pieces of at most `size` tokens, cut between words where it has any."""
        offsets = self.pieces(text).offsets
        if len(offsets) <= size or len(text) < 2:
            return [text]
        step = math.ceil(len(offsets) / math.ceil(len(offsets) / size))
        cuts, at = [0], 0
        while len(offsets) - at > size:
            words = (i for i in range(at + step, at + step // 2, -1) if _starts_word(text, offsets[i][0]))
            at = next(words, at + step)
            cuts.append(offsets[at][0])
        pieces = [text[a:b].strip() for a, b in zip(cuts, [*cuts[1:], len(text)], strict=True)]
        # Half a word can take more tokens alone than it did in place, so each piece is counted again.
        return [part for piece in pieces if piece for part in (self.split(piece, size) if piece != text else [text])]

    def embed(self, texts: Sequence[str], kind: TextKind = "passage") -> np.ndarray:
        """Unit vectors [texts, dimension]. A text of more than `room` tokens is refused, never cut."""
        self.load()
        rows = [encoding.ids for encoding in self.tokenizer.encode_batch([self._prompts[kind] + t for t in texts])]
        if rows and (longest := max(map(len, rows))) > self.window:
            raise TooLong(f"a text has {longest:,} tokens and {self.name} reads {self.window}; split it")
        skip = 0 if self._pool_prompt or not self._prompts[kind] else self._prompt_tokens(kind) - 1
        vectors = np.zeros((len(rows), self.dimension), np.float32)
        filled = [number for number, row in enumerate(rows) if row]
        if filled:
            vectors[filled] = self.in_batches(partial(self._forward, skip=skip), [TokenRow(rows[i]) for i in filled])
        return vectors

    def tflop_of(self, texts: Sequence[str], kind: TextKind) -> float:
        """The cost of embedding these texts."""
        self.load()
        return self.tflop(sum(self.count(texts)) + len(texts) * self._prompt_tokens(kind))

    def load(self) -> None:
        if self.model is None:
            model = shared(self._load_weights, key=("embedder", self.folder))
            self.parameters = model.num_parameters()
            self.model = model

    def _encode(self, texts: Sequence[str]) -> list[Any]:
        return self.tokenizer.encode_batch(list(texts), add_special_tokens=False)

    def _prompt_tokens(self, kind: TextKind) -> int:
        """The prompt's tokens and the special ones."""
        return len(self.tokenizer.encode(self._prompts[kind]))

    def _json(self, name: str) -> Any:
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.exists() else {}

    def _configure(self, prefixes: dict[str, str | None]) -> None:
        from tokenizers import Tokenizer

        config, words = self._json("config.json"), self._json("tokenizer_config.json")
        if (self.folder / "tokenizer.json").exists():
            self.use_tokenizer(Tokenizer.from_file(str(self.folder / "tokenizer.json")))
        else:
            from transformers import AutoTokenizer

            self.use_tokenizer(AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False).backend_tokenizer)
        unknown = words.get("unk_token") or self._json("special_tokens_map.json").get("unk_token") or "[UNK]"
        self._unknown = self.tokenizer.token_to_id(unknown["content"] if isinstance(unknown, dict) else unknown)
        self.pad = config.get("pad_token_id") or 0

        limits = (words.get("model_max_length"), config.get("max_position_embeddings"))
        stated = self._json("sentence_bert_config.json").get("max_seq_length")
        self.window = int(min(stated or min(filter(None, limits), default=512), MAX_WINDOW))
        prompts = self._json("config_sentence_transformers.json").get("prompts") or {}
        passage = prompts.get("document") or prompts.get("passage") or prompts.get("corpus") or ""
        self._prompts = {"query": prompts.get("query") or "", "passage": passage}
        self._prompts |= {kind: prefix for kind, prefix in prefixes.items() if prefix is not None}
        # The tokens left for text. A prompt can change how the first word is split, hence the two to spare.
        spare = 2 if any(self._prompts.values()) else 0
        self.room = self.window - max(self._prompt_tokens("query"), self._prompt_tokens("passage")) - spare

        pooling: dict[str, Any] = {"pooling_mode": "mean"}  # as sentence-transformers reads a plain encoder
        for module in self._json("modules.json"):
            layer = module["type"].rsplit(".", 1)[-1]
            if layer == "Pooling":
                pooling = json.loads((self.folder / module["path"] / "config.json").read_bytes())
            elif layer not in ("Transformer", "Normalize"):
                raise ModelError(f"embedder '{self.name}' has a {layer} layer, which is not supported; choose another")
        modes = pooling.get("pooling_mode") or [mode for key, mode in _POOLING.items() if pooling.get(key)]
        self._modes = [modes] if isinstance(modes, str) else modes
        if not self._modes or not set(self._modes) <= set(_POOLING.values()):
            raise ModelError(f"embedder '{self.name}' pools by {self._modes}, which is not supported; choose another")
        self._pool_prompt = pooling.get("include_prompt", True)
        self.dimension: int = (config.get("hidden_size") or config.get("dim") or config["d_model"]) * len(self._modes)

    def _load_weights(self) -> Any:
        from transformers import AutoModel

        from kenroute.models.encoders.packing import pack_layers

        model = load_pretrained(AutoModel, self.name, self.folder, unused="pooler.", dtype="float32")
        if model.config.model_type in _PLAIN_LAYERS:
            pack_layers(model)
        return model

    def _forward(self, rows: list[TokenRow], skip: int) -> np.ndarray:
        """`skip` is the number of leading tokens that pooling leaves out."""
        import torch

        inputs = self.inputs(rows)
        states = self.model(**inputs).last_hidden_state
        lengths = inputs["attention_mask"].sum(1)
        weights = inputs["attention_mask"][..., None].float()  # [rows, tokens, 1]
        weights[:, :skip] = 0
        pooled = torch.cat([_pool(mode, states, weights, lengths) for mode in self._modes], dim=1)
        return torch.nn.functional.normalize(pooled, dim=1).numpy()


def _pool(mode: str, states: Any, weights: Any, lengths: Any) -> Any:
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[range(len(states)), lengths - 1]
    if mode == "max":
        return states.masked_fill(weights == 0, -1e9).amax(1)
    if mode == "weightedmean":
        weights = weights * weights.new_ones(weights.shape).cumsum(1)
    total = weights.sum(1).clamp(min=1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


@lru_cache(maxsize=65_536)
def _script(letter: str) -> str:
    return unicodedata.name(unicodedata.normalize("NFKD", letter)[0], "").partition(" ")[0]


def _starts_word(text: str, at: int) -> bool:
    return at > 0 and (text[at - 1].isspace() or text[at : at + 1].isspace())
