import json
import random
from pathlib import Path

import pytest
import torch
import typer
from pytest import approx
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.support.nli import is_right
from kenroute.errors import InputError, ModelError, SignalError
from kenroute.evaluation.nli_tuning import Labelled, corrupted, main, read_pairs, tune
from kenroute.models.encoders.deberta import quick_deberta
from kenroute.models.encoders.nli import FORMAT, Nli, serving_nli
from kenroute.signals.encoders import MASK, TRUNC, NliSpec
from tests.support.encoders import tiny_encoder

SAMPLE = Path(__file__).parents[1] / "formats" / "nli-tuning-1.safetensors"
PAIRS = [Labelled("the dog runs", "dog runs", "entailment"), Labelled("the cat sleeps", "cat runs", "contradiction")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny_encoder(tmp_path_factory.mktemp("nli")))


def judge(nli, *pairs):
    return nli.judge([nli.row(pair) for pair in pairs])


@pytest.mark.parametrize("family", ["bert", "deberta-v2"])
def test_batched_judgements_equal_those_of_transformers(tmp_path, family):
    path = tiny_encoder(tmp_path, family=family)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    nli, pairs = (
        serving_nli(NliSpec(hf=str(path))),
        [("dog", "cat"), ("the dog runs " * 7, "cat"), ("a cat " * 30, "a")],
    )
    with torch.no_grad():
        expected = torch.cat([model(**tokenizer(*pair, return_tensors="pt")).logits for pair in pairs]).softmax(1)
    assert judge(nli, *pairs) == approx(expected[:, [1, 0, 2]].numpy(), abs=1e-4)
    assert bool(nli._quick) == (family == "deberta-v2")
    for pair, one in zip(pairs, expected, strict=True):
        assert judge(nli, pair)[0, 0] == approx(float(one[1]), abs=1e-4)


def test_markers_are_tokens_and_their_names_are_text():
    nli = Nli(NliSpec())
    assert nli.row((f"a dog{TRUNC}", "b")) == nli.row(("a dog", "b"))
    assert nli.row((f"a {MASK} runs", "b")).ids.count(nli.mask) == 1
    assert not set(nli.row(("[MASK] [SEP] [CLS] [PAD]", "b")).ids[1:-3]) & set(nli.special)
    assert nli._quick, "the default model does not take the quick pass"


def test_text_past_the_window_is_refused(folder):
    with pytest.raises(SignalError, match="reads 512"):
        Nli(NliSpec(hf=folder)).row(("dog " * 600, "cat"))


def test_a_model_without_an_entailment_class_is_refused(tmp_path):
    with pytest.raises(ModelError, match="none is 'entailment'"):
        Nli(NliSpec(hf=str(tiny_encoder(tmp_path, id2label={0: "sad", 1: "glad"}))))


def test_corruption_changes_one_side(folder):
    nli, pair = Nli(NliSpec(hf=folder)), PAIRS[0]
    cut = [row[:2] for row in corrupted(nli, pair, "trunc", random.Random(0))]
    assert cut == [(f"the{TRUNC}", "dog runs"), (f"the dog{TRUNC}", "dog runs"), ("the dog runs", f"dog{TRUNC}")]
    masked = corrupted(nli, pair, "mask", random.Random(0))
    assert len(masked) == 20 and len(set(masked)) > 5
    for row in masked:
        assert row.label == pair.label and (row.premise == pair.premise or row.hypothesis == pair.hypothesis)
        assert len(nli.row(row[:2]).ids) == len(nli.row(pair[:2]).ids)


@pytest.mark.parametrize("marker", ["trunc", "mask"])
def test_tuning_learns_keeps_the_backbone_and_survives_its_file(folder, tmp_path, marker):
    nli = Nli(NliSpec(hf=folder))
    before = {id(parameter): parameter.clone() for parameter in nli.model.parameters()}
    rows = [row for pair in PAIRS for row in corrupted(nli, pair, marker, random.Random(1))]
    untuned = is_right(nli, rows).mean()
    tune(nli, PAIRS * 40, marker, learning_rate=0.02, max_steps=80)
    assert is_right(nli, rows).mean() > max(untuned, 0.8)

    changed = {n for n, p in nli.model.named_parameters() if id(p) in before and not p.equal(before[id(p)])}
    assert changed == {
        f"{layer}.{part}" for layer in ("bert.pooler.dense", "classifier") for part in ("weight", "bias")
    }
    embedding = nli.model.get_input_embeddings()
    assert not embedding.marker.equal(embedding.table.weight[nli.mask])

    nli.save_tuning(tmp_path / "tuning")
    loaded, pairs = serving_nli(NliSpec(hf=folder, tuning=tmp_path / "tuning")), [row[:2] for row in rows]
    assert judge(loaded, *pairs) == approx(judge(nli, *pairs), abs=1e-5)


def test_the_version_1_sample_opens(folder):
    nli, stored = Nli(NliSpec(hf=folder, tuning=SAMPLE)), load_file(SAMPLE)
    assert nli.marker == "trunc" and stored.keys() == nli.tunable().keys()
    assert all(parameter.equal(stored[name]) for name, parameter in nli.tunable().items())
    assert nli.row((f"dog{TRUNC}", "cat")) != nli.row(("dog", "cat"))


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "version 2"), ({"model": "other"}, "tuned for other"), (None, "damaged")]
)
def test_an_unsuitable_tuning_is_refused(folder, tmp_path, change, message):
    described = {"version": 1, "model": "bert-nli", "revision": None, "marker": "trunc"} | (change or {})
    save_file(load_file(SAMPLE) if change else {}, tmp_path / "tuning", {FORMAT: json.dumps(described)})
    with pytest.raises(ModelError, match=message):
        Nli(NliSpec(hf=folder, tuning=tmp_path / "tuning"))


def test_the_command(folder, tmp_path, capsys):
    data = tmp_path / "pairs.jsonl"
    data.write_text("\n".join(json.dumps(pair._asdict()) for pair in PAIRS))
    main(data, tmp_path / "tuning", model=folder)
    assert Nli(NliSpec(hf=folder, tuning=tmp_path / "tuning")).marker == "trunc"

    data.write_text('{"premise": "a", "hypothesis": "b", "label": "entails"}')
    with pytest.raises(typer.Exit):
        main(data, tmp_path / "other", model=folder)
    assert "did you mean 'entailment'" in capsys.readouterr().err

    data.write_text('\n{"premise": "a", "hypothesis": "b", "label": 0}')
    with pytest.raises(InputError, match="line 2"):
        read_pairs(data)


def test_rough_judgements_are_close_and_close_calls_are_exact():
    nli = serving_nli(NliSpec())
    nli._rough = quick_deberta(nli.model, nli.window, nli._probe, torch.bfloat16)  # on any processor
    texts = ["Paris", "It is Paris, France.", "Lyon", "a large city"]
    rows = [nli.row((a, b)) for a in texts for b in texts]
    exact, rough = nli.judge(rows), nli.judge(rows, "rough")
    assert 0 < abs(rough - exact).max() < 0.1
    assert (nli.judge(rows, "class").argmax(1) == exact.argmax(1)).all()
    nli._rough = lambda input_ids, **_: torch.zeros(len(input_ids), 3)  # every call is close
    assert nli.judge(rows, "class") == approx(exact, abs=1e-5)
