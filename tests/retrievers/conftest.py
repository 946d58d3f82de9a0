import json
import string

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from kenroute.models.encoders.embedder import Embedder, load_embedder
from kenroute.retrievers.documents.readers import read_sections

WORDS = "cats purr dogs bark owls hoot bees hum at night all day the sky is blue do what when pets wild"


@pytest.fixture
def embedder_folder(tmp_path):
    """An embedder's files, with a window of 64 tokens and no weights yet. Other English words are spelt out."""
    folder = tmp_path / "embedder"
    folder.mkdir()
    letters = string.ascii_lowercase + string.digits
    names = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *WORDS.split(),
        *letters,
        *(f"##{c}" for c in letters),
        *string.punctuation,
    ]
    tokenizer = Tokenizer(models.WordPiece({name: n for n, name in enumerate(names)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(names[:4])
    tokenizer.enable_truncation(16)  # as published tokenizers often have; it must not apply
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"unk_token": "[UNK]"}')
    (folder / "config.json").write_text(json.dumps({"hidden_size": len(names)}))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 64}')
    return folder


@pytest.fixture
def counter(embedder_folder, monkeypatch):
    """The default embedder becomes one that counts tokens, so that cosines are known and torch is not needed."""

    def count(self, rows, skip):
        vectors = np.stack([np.bincount(row.ids[1:-1], minlength=self.dimension) for row in rows])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    monkeypatch.setattr(Embedder, "_forward", count)
    monkeypatch.setattr(Embedder, "load", lambda self: setattr(self, "parameters", 1000))
    embedder = load_embedder(str(embedder_folder))
    monkeypatch.setattr("kenroute.retrievers.store.building.DEFAULT_EMBEDDER", embedder.name)
    monkeypatch.setattr("kenroute.retrievers.foreign.load_embedder", lambda: embedder)
    return embedder


@pytest.fixture
def docs(tmp_path):
    folder = tmp_path / "docs"
    folder.mkdir()
    (folder / "pets.md").write_text("# Pets\n\nCats purr all day.\n")
    (folder / "owls.txt").write_text("Owls hoot at night.\n")
    (folder / "bees.txt").write_text("Bees hum.\n")
    return folder


@pytest.fixture
def read(tmp_path):
    """The sections of a file with this content, and what was skipped."""

    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        skipped = []
        return list(read_sections(tmp_path / name, name, skipped)), skipped

    return read
