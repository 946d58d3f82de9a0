import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, BertModel

from kenroute.errors import ModelError, TooLong
from kenroute.evaluation.sources.questions.rows import read_rows
from kenroute.grading.words import contains
from kenroute.measures.pool import _with_others
from kenroute.models.encoders.embedder import DEFAULT_REVISION, MULTILINGUAL, load_embedder
from kenroute.models.encoders.packing import pack_layers
from kenroute.records import Passage
from kenroute.retrievers.index import IndexRetriever, describe_index
from kenroute.retrievers.store.building import build_index

ROOT = Path(__file__).parents[2]


@pytest.fixture
def bert(embedder_folder):
    torch.manual_seed(0)
    config = BertConfig(vocab_size=140, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    model = BertModel(config).eval()
    model.save_pretrained(embedder_folder)
    return model


def pooled(folder, **config):
    (folder / "pool").mkdir()
    (folder / "pool" / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text('[{"path": "pool", "type": "sentence_transformers.models.Pooling"}]')
    return load_embedder(str(folder))


@pytest.mark.parametrize(
    "config, pool",
    [
        ({"pooling_mode_mean_tokens": True}, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode": "weightedmean"}, lambda states: torch.arange(1.0, 5) @ states),
        ({"pooling_mode": ["cls", "mean"]}, lambda states: torch.cat([states[0], states.mean(0)])),
    ],
)
def test_pooling_follows_the_models_settings_beside_a_longer_text(embedder_folder, bert, config, pool):
    expected = pool(bert(torch.tensor([[2, 4, 5, 3]])).last_hidden_state[0]).detach().numpy()
    found = pooled(embedder_folder, **config).embed(["cats purr", "owls hoot at night all day"])[0]
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=1e-5)


def test_prompts_are_read_and_can_be_left_out_of_the_pooling(embedder_folder, bert):
    prompts = {"prompts": {"query": "dogs ", "passage": "bark "}}
    (embedder_folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    embedder = pooled(embedder_folder, pooling_mode="mean", include_prompt=False)
    for kind, prompt in (("query", 6), ("passage", 7)):
        expected = bert(torch.tensor([[2, prompt, 4, 3]])).last_hidden_state[0, 2:].mean(0).detach().numpy()
        np.testing.assert_allclose(embedder.embed(["cats"], kind)[0], expected / np.linalg.norm(expected), atol=1e-5)


def test_text_is_never_cut_and_special_tokens_stay_text(embedder_folder, bert):
    embedder = load_embedder(str(embedder_folder))
    assert embedder is load_embedder(str(embedder_folder))
    assert embedder.count(["[SEP]"]) == [5]
    assert embedder.embed(["cats " * 62]).shape == (1, 16)
    with pytest.raises(TooLong, match="65 tokens"):
        embedder.embed(["cats " * 63])


def test_missing_weights_and_unknown_layers_are_refused(embedder_folder, bert, tmp_path):
    dense = shutil.copytree(embedder_folder, tmp_path / "dense")
    (dense / "modules.json").write_text('[{"path": "2", "type": "sentence_transformers.models.Dense"}]')
    with pytest.raises(ModelError, match="Dense"):
        load_embedder(str(dense))
    weights = load_file(embedder_folder / "model.safetensors")
    save_file({k: v for k, v in weights.items() if "query" not in k}, embedder_folder / "model.safetensors")
    with pytest.raises(ModelError, match="lacks 2 weights"):
        load_embedder(str(embedder_folder)).load()


@pytest.fixture(scope="module")
def handbook(tmp_path_factory):
    out = tmp_path_factory.mktemp("handbook")
    assert build_index([ROOT / "examples" / "handbook"], out).skipped == ()
    return IndexRetriever(out)


def test_the_default_embedder_finds_the_handbooks_answers(handbook):
    rows = [row for row in read_rows(ROOT / "examples" / "questions.jsonl") if row.set == "handbook"]
    for row, hits in zip(rows, handbook.search([row.query for row in rows], 2), strict=True):
        assert any(contains(passage.text, row.answers) for passage in hits.passages), row.query
    [hits] = handbook.search(["The river rose in spring and fell again. " * 60 + rows[0].query], 1)
    assert contains(hits.passages[0].text, rows[0].answers)


@pytest.mark.parametrize(
    "query", ["พนักงานมีวันลาพักร้อนกี่วัน", "员工每年有多少天年假？", "中国的首都是什么", "これはなんですか", "Где офис?"]
)
def test_a_script_that_the_embedder_cannot_read_gives_no_hit_and_a_warning(handbook, query):
    [hits] = handbook.search([query], 3)
    assert hits.passages == () and MULTILINGUAL in hits.warnings[0]


def test_accents_symbols_and_a_foreign_name_do_not_stop_a_search(handbook):
    [hits] = handbook.search(["Is the café’s Wi-Fi 😀 named π or 北京?"], 1)
    assert "Heron" in hits.passages[0].text and hits.warnings == ()


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_index_opens_whole(version):
    path = ROOT / "tests" / "formats" / f"index-v{version}"
    info = describe_index(path)
    assert (info.revision, info.passages, info.chunk_tokens) == (DEFAULT_REVISION, 2, 48)
    [hits] = IndexRetriever(path).search(["Owls\nOwls hunt mice at night."], 5)
    assert hits.passages == (
        Passage("Owls hunt mice at night.", "notes.jsonl", "n1", "Owls", score=pytest.approx(1, abs=1e-4)),
        Passage("The ferry leaves at noon.", "notes.jsonl", "n2", score=pytest.approx(0, abs=0.3)),
    )


def test_prompts_that_wait_together_each_get_their_own_vector():
    embedder = load_embedder()
    texts = [f"Question {number} " * (1 + number) for number in range(24)]
    with ThreadPoolExecutor(12) as requests:
        vectors = [some[0] for some in requests.map(lambda text: _with_others(embedder, [text]), texts)]
    np.testing.assert_allclose(vectors, [embedder.embed([text], "query")[0] for text in texts], atol=1e-5)


def test_packed_layers_give_the_same_for_any_number_of_rows():
    model = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.Linear(24, 8, bias=False))
    inputs = [torch.randn(rows, tokens, 16) for rows, tokens in ((1, 1), (3, 7), (2, 32), (5, 40))]
    with torch.inference_mode():
        expected = list(map(model, inputs))
        pack_layers(model)
        torch.testing.assert_close(list(map(model, inputs)), expected)
