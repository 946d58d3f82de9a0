import asyncio
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda

from benchmarks.support.upstream import Upstream
from kenroute import Router
from kenroute.errors import InputError, KenrouteError
from kenroute.integrations.faiss_retriever import FaissRetriever
from kenroute.messages.queries import parse_documents
from kenroute.records import Passage
from kenroute.retrievers.foreign import ForeignRetriever, score_passages
from kenroute.retrievers.index import IndexRetriever, describe_index
from kenroute.retrievers.store import vectors
from kenroute.retrievers.store.building import build_index
from kenroute.retrievers.terms import codes
from tests.support.tiers import write_policy


@pytest.fixture
def retriever(docs, tmp_path, counter):
    (docs / "copy.txt").write_text("Bees hum.")
    build_index([docs], tmp_path / "out")
    return IndexRetriever(tmp_path / "out")


def test_a_stored_passage_finds_itself_and_a_large_top_k_gives_no_phantom_or_repeat(retriever):
    [hits] = retriever.search(["Cats purr all day."], np.int64(50))
    assert hits.passages[0] == Passage("Cats purr all day.", "docs/pets.md", title="Pets", score=1.0)
    assert [passage.text for passage in hits.passages[1:]] == ["Bees hum.", "Owls hoot at night."]
    assert hits.passages[1].score == pytest.approx(1 / 15**0.5)  # they share the full stop
    assert hits.tflop == 2 * 1000 * 7 / 1e12


def test_a_query_scores_the_same_alone_in_a_batch_and_from_threads(retriever):
    queries = ["owls", "", "ไทย", "bees hum " * 90, "cats \ud83d"] * 2
    with ThreadPoolExecutor(8) as pool:
        alone = list(pool.map(lambda query: retriever.search([query], 2)[0], queries))
    assert retriever.search(queries, 2) == alone
    assert [len(hits.passages) for hits in alone[:5]] == [2, 0, 0, 2, 2]
    assert retriever.search([], 2) == []


@pytest.mark.parametrize("context", ["The sky is blue. " * 200, "Bees hum. " * 200, "the sky is blue\n" * 200], ids=len)
def test_a_question_after_a_long_context_finds_its_passage(retriever, context):
    [hits] = retriever.search([context + "Do owls hoot at night?"], 1)
    assert (hits.passages[0].source, hits.warnings) == ("docs/owls.txt", ())


def test_a_query_too_long_to_read_whole_says_so(retriever):
    [hits] = retriever.search(["The sky is blue. " * 2000 + "Do owls hoot at night?"], 1)
    assert hits.passages[0].source == "docs/owls.txt" and "10,006 tokens" in hits.warnings[0]


def test_a_callers_passages_keep_their_order_and_score_by_their_best_window(counter):
    passages = [Passage("bees hum", "a"), Passage("sky " * 124 + "owls " * 62), Passage("ไทย"), Passage("cats")]
    hits = score_passages("owls cats", passages)
    assert [(p.text, p.source) for p in hits.passages] == [(p.text, p.source) for p in passages]
    assert [p.score for p in hits.passages] == pytest.approx([0, 0.5**0.5, 0, 0.5**0.5])
    assert "multilingual" in hits.warnings[0]
    assert [p.score for p in score_passages("ไทย", passages).passages] == [0] * 4


def test_a_langchain_retriever_is_rescored_and_its_errors_are_ours(counter):
    found = [Document("bees", metadata={"source": "b.md"}), Document("owls"), Document("cats")]
    [hits] = ForeignRetriever(RunnableLambda(lambda query: found)).search(["owls"], 2)
    assert [(p.source, p.score) for p in hits.passages] == [("b.md", 0), ("document 2", 1)]
    assert ForeignRetriever(RunnableLambda(lambda query: [])).search(["owls"], 2)[0].passages == ()

    def down(query):
        raise ConnectionError("refused")

    with pytest.raises(KenrouteError, match="refused") as caught:
        ForeignRetriever(RunnableLambda(down)).search(["owls"], 2)
    assert caught.value.retryable
    with pytest.raises(InputError, match="as_retriever"):
        ForeignRetriever(object())


def test_an_index_serves_as_a_langchain_retriever(retriever, docs):
    ours = FaissRetriever(index=str(retriever.path), top_k=2)
    found = ours.invoke("owls hoot")
    assert len(found) == 2 and found[0].metadata["source"] == "docs/owls.txt"
    assert asyncio.run(ours.ainvoke("owls hoot", top_k=1)) == found[:1]
    with pytest.warns(UserWarning, match="multilingual"):
        assert ours.invoke("ไทย") == []
    with pytest.raises(ValueError, match="no index"):
        FaissRetriever(index=docs)
    with pytest.raises(ValueError, match="topk"):
        FaissRetriever(index=retriever.path, topk=1)


def test_an_empty_set_of_vectors_gives_no_hit(tmp_path):
    vectors.write_vectors(tmp_path, [], 0, 4)
    assert vectors.VectorSearch(tmp_path, 0).search(np.ones((1, 4), np.float32), 3) == [{}]


@pytest.mark.parametrize("spread", [0.5, 5])
def test_approximate_search_keeps_its_recall_by_visiting_more_cells(tmp_path, monkeypatch, spread):
    monkeypatch.setattr(vectors, "APPROXIMATE_FROM", 1000)
    monkeypatch.setattr(vectors, "_BLOCK", 3333)
    random = np.random.default_rng(0)
    points = random.normal(size=(100, 32))[random.integers(100, size=10_200)]
    points = (points + spread * random.normal(size=points.shape)).astype(np.float32)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    stored, queries = points[:10_000], points[10_000:]
    probes = vectors.write_vectors(tmp_path, [stored], *stored.shape)
    found = vectors.VectorSearch(tmp_path, probes).search(queries, 10)
    truth = np.argsort(-queries @ stored.T)[:, :10]
    assert np.mean([len(set(rows) & set(hits)) / 10 for rows, hits in zip(truth, found, strict=True)]) >= 0.95
    assert probes == 16 if spread < 1 else 16 < probes < 100


def test_an_approximate_index_of_documents(tmp_path, counter, monkeypatch):
    monkeypatch.setattr(vectors, "APPROXIMATE_FROM", 500)
    (tmp_path / "c.jsonl").write_text("".join(f'{{"id": {n}, "text": "owls {n}"}}\n' for n in range(100, 700)))
    build_index([tmp_path / "c.jsonl"], tmp_path / "out")
    assert describe_index(tmp_path / "out").probes
    assert IndexRetriever(tmp_path / "out").search(["555 owls"], 1)[0].passages[0].id == "555"


def test_macos_searches_without_faiss_and_finds_the_same(retriever, docs, tmp_path, monkeypatch):
    expected = retriever.search(["owls hoot all day"], 3)
    monkeypatch.setattr(vectors, "USE_FAISS", False)
    monkeypatch.setattr(vectors, "APPROXIMATE_FROM", 2)
    monkeypatch.setitem(sys.modules, "faiss", None)  # importing it fails
    build_index([docs], tmp_path / "mac")
    assert IndexRetriever(tmp_path / "mac").search(["owls hoot all day"], 3) == expected


def test_an_e5_embedder_gets_its_prefixes_and_others_can_be_given(retriever, docs, embedder_folder, tmp_path):
    e5 = shutil.copytree(embedder_folder, tmp_path / "e5-small-v2")
    build_index([docs], tmp_path / "e5", embedder=str(e5))
    info = describe_index(tmp_path / "e5")
    assert (info.query_prefix, info.passage_prefix) == ("query: ", "passage: ")
    assert build_index([docs], tmp_path / "e5", passage_prefix="sky ").embedded == 4
    assert describe_index(tmp_path / "e5").fingerprint != info.fingerprint


@pytest.mark.parametrize("overlap", [0, 5])
def test_hits_grow_within_the_budget_and_repeat_nothing(tmp_path, counter, overlap):
    lines = [f"{animal} hum at night." for animal in ("Cats", "Dogs", "Owls", "Bees", "Pets", "Wild")]
    (tmp_path / "a.txt").write_text(" ".join(lines))
    build_index([tmp_path / "a.txt"], tmp_path / "out", chunk_tokens=10, overlap_tokens=overlap)

    def read(tokens):
        [hits] = IndexRetriever(tmp_path / "out").search(["owls bees"], 1, read_tokens=tokens)
        return [passage.text for passage in hits.passages]

    assert read(1) == [" ".join(lines[2:4])]  # the best hit is read whatever its size
    assert read(20) == [" ".join(lines[2 : 5 if overlap else 6])]
    assert read(500) == [" ".join(lines)]


@pytest.mark.parametrize(
    "question, named",
    [
        ("Is INV-2024-0103 paid, under v2.4.1?", ["INV-2024-0103", "v2.4.1"]),
        ("What do error 0x80070005, exit code 52 and --dry-run mean?", ["0x80070005", "52", "--dry-run"]),
        ("What is max_connections?", ["max_connections"]),
        ("Is a 30-day part-time stay in 2027 over 1.5 times 400 euros?", []),
        ("Can I order 5 laptops by 14.05.2027?", []),
        ("Why is it that order 1042 was late, and what is order 7 status?", ["1042", "7"]),
    ],
)
def test_codes_are_names_and_not_amounts(question, named):
    assert [code.text for code in codes(question)] == named


def test_a_langchain_document_keeps_its_sheet_and_gives_it_back(tmp_path, counter):
    build_index([Path(__file__).parent / "saved" / "orders.xlsx"], tmp_path / "out")
    documents = FaissRetriever(index=tmp_path / "out", top_k=1, read_tokens=500).invoke("order 00102")
    [passage] = parse_documents(documents)
    assert passage.place == "orders.xlsx, sheet Orders" and passage.id == "row 5"


def test_an_exponent_reaches_the_prompt_and_the_sources(docs, tmp_path, counter):
    (docs / "pump.html").write_text("<p>" + "cats " * 70 + "purr for 10<sup>6</sup> day")
    build_index([docs], tmp_path / "out")
    with Upstream("Yes.") as server:
        policy = write_policy(tmp_path, {"one": server.url})
        result = Router(policy, docs=[tmp_path / "out"]).ask("cats purr for 10⁶ day")
    assert "10⁶ day" in result.sources[0].text
    assert "purr for 10⁶ day" in server.requests[0].body["messages"][-1]["content"].replace(
        "cats purr for 10⁶ day", "", 1
    )
