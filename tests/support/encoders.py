"""Tiny random encoders: an NLI model and a masked language model, saved as ordinary checkpoints."""

from pathlib import Path

LABELS = {0: "contradiction", 1: "ENTAILMENT", 2: "neutral"}
_LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789"
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "dog", "cat", "runs", "sleeps", "the", *"[].?:|", *_LETTERS]


def tiny_encoder(folder: Path, kind: str = "nli", family: str = "bert", **config) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSequenceClassification, BertTokenizer

    words = [*_WORDS, *(f"##{letter}" for letter in _LETTERS)]
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"vocab_size": len(words), "initializer_range": 0.5, "id2label": LABELS}
    if family == "deberta-v2":
        shape |= {"relative_attention": True, "position_buckets": 32, "pos_att_type": ["p2c", "c2p"]}
        shape |= {"share_att_key": True, "norm_rel_ebd": "layer_norm", "pooler_hidden_size": 16}
    torch.manual_seed(0)
    auto = AutoModelForSequenceClassification if kind == "nli" else AutoModelForMaskedLM
    path = Path(folder) / f"{family}-{kind}"
    auto.from_config(AutoConfig.for_model(family, **(shape | config))).save_pretrained(path)
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(path)
    return path
