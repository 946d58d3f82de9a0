"""Questions over documents, with the default embedder."""

import json
import shutil
from pathlib import Path

import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda

from benchmarks.support.upstream import Upstream
from kenroute import Router
from kenroute.models.encoders.embedder import load_embedder
from kenroute.retrievers.index import IndexRetriever, describe_index
from kenroute.retrievers.store.building import build_index
from tests.support.tiers import write_policy

ROOT = Path(__file__).parents[2]
CITIES = ["Madrid", "Lyon", "Oslo", "Porto", "Milan", "Ghent", "Graz", "Turku", "Cork", "Basel", "Split", "Brno"]
LEASES = {"birch-lane": 810, "harbour-road": 1250, "mill-street": 940}
CODES = {6: "Could not resolve host.", 42: "Aborted by callback.", 52: "The server did not reply anything."}
SCANNER = "The scanner blinks when it is jammed. " + "This has happened since the move. " * 9 + "Lift the lever."
LEAVE = [("user", "How many days of paid annual leave do full-time employees get?"), ("assistant", "27 days")]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    docs = shutil.copytree(ROOT / "examples" / "handbook", tmp_path_factory.mktemp("questions") / "docs")
    invoices = (f"Invoice INV-2024-{101 + n:04} was issued to the {CITIES[n % 12]} office." for n in range(20))
    (docs / "invoices.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in invoices))
    for name, rent in LEASES.items():
        (docs / f"{name}-lease.txt").write_text(f"The monthly rent is {rent} euros. The deposit is {2 * rent} euros.")
    rows = "".join(f"| {city} | {100 + n} | {30 + n} |\n" for n, city in enumerate(CITIES))
    (docs / "limits.md").write_text(f"# Travel limits\n\n| City | Hotel | Taxi |\n|---|---|---|\n{rows}")
    (docs / "tool.txt").write_text("EXIT CODES\n" + "".join(f"    {n:<7}{text}\n\n" for n, text in CODES.items()))
    footer = "Need help with your boiler? Our friendly team answers calls, letters and emails on every working day"
    for n in range(8):
        (docs / f"memo{n}.md").write_text(f"{footer} (form {n}).")
    (docs / "heating.md").write_text("Hold the red button for five seconds to restart the boiler.")
    (docs / "faults.md").write_text(f"# Scanner\n\n{SCANNER}\n\n# Plants\n\nWater the ferns on Mondays.")
    build_index([docs], docs.parent / "index")
    return IndexRetriever(docs.parent / "index")


@pytest.fixture
def routed(tmp_path):
    """A router that answers only what its documents cover, and the server that it calls."""
    with Upstream("Yes.") as server:

        def routed(spec, **options):
            route = {"name": "r", "model": "m", "retriever": "docs", "when": {"coverage": {"at_least": 0}}}
            policy = write_policy(tmp_path, {"m": server.url}, retrievers={"docs": spec}, routes=[route])
            return Router(policy, **options), server

        yield routed


def best(index, question):
    return index.search([question], 1)[0].passages[0]


def test_a_named_record_comes_first_however_its_number_is_typed(index):
    for n in range(101, 121):
        assert f"INV-2024-0{n}" in best(index, f"Where did invoice INV-2024-0{n} go?").text
    for typed in ("inv 2024 0107", "INV2024-0107", "INV–2024–0107", "invoice 0107"):
        assert "0107" in best(index, f"Who got {typed}?").text


@pytest.mark.parametrize(
    "question, absent", [("Where did invoice INV-2024-0999 go?", "INV-2024-0999"), ("What is exit code 91?", "91")]
)
def test_a_code_that_no_document_has_is_not_covered(index, question, absent):
    [hits] = index.search([question], 3)
    assert hits.passages[0].score > 0.5 and hits.coverage < 0
    assert hits.warnings == (f"no document mentions {absent}",)


@pytest.mark.parametrize("code", CODES)
def test_an_exit_code_finds_its_own_entry(index, code):
    [hits] = index.search([f"What does exit code {code} mean?"], 1)
    assert hits.passages[0].text == f"{code}: {CODES[code]}" and hits.coverage >= 0


def test_a_list_is_read_whole_unless_one_entry_is_named(index):
    named, described = index.search(["What is exit code 42?", "Which exit code is for a bad host?"], 1, read_tokens=99)
    assert [passage.shown for passage in named.passages] == [f"[docs/tool.txt] EXIT CODES: 42: {CODES[42]}"]
    whole = "\n".join(f"{code}: {text}" for code, text in CODES.items())
    assert [(passage.title, passage.text) for passage in described.passages] == [("EXIT CODES", whole)]


def test_a_files_name_is_searched_and_shown(index, routed):
    router, server = routed({"index": str(index.path), "top_k": 1})
    for name, rent in LEASES.items():
        router.ask(f"What is the monthly rent in the {name.replace('-', ' ').title()} lease?")
        assert server.requests[-1].question.startswith(f"[docs/{name}-lease.txt] The monthly rent is {rent} ")


def test_a_row_is_found_with_its_column_names(index):
    for n, city in enumerate(CITIES):
        assert best(index, f"What is the taxi limit in {city}?").text.endswith(f"| Taxi: {30 + n}")


def test_repeated_boilerplate_leaves_room_for_the_answer(index):
    [hits] = index.search(["Who can help with my boiler?"], 2)
    assert "friendly team" in hits.passages[0].text and "red button" in hits.passages[1].text


def test_the_score_stays_the_cosine_whatever_the_rank(index):
    question, embedder = "Where did invoice INV-2024-0103 go?", load_embedder()
    found = index.search([question], 3)[0].passages
    cosines = embedder.embed([passage.text for passage in found]) @ embedder.embed([question], "query")[0]
    assert [passage.score for passage in found] == pytest.approx(cosines, abs=1e-5)


def test_read_tokens_gives_the_model_and_the_sources_the_text_around_a_hit(index, routed):
    question = "Why does the scanner blink?"
    assert "lever" not in best(index, question).text
    router, server = routed({"index": str(index.path), "top_k": 1, "read_tokens": 512})
    [source] = router.ask(question).sources  # the next heading has nothing to do with it
    assert source.text == SCANNER and source.shown in server.requests[0].question


@pytest.mark.parametrize(
    "question, found",
    [
        ("And part-time ones?", "Part-time employees"),
        ("Can they be carried over?", "carried over"),
        ("What is the meal allowance on a trip?", "52 euros"),
        ("And how long is parental leave?", "22 weeks"),
        ("Who wrote Dracula?", None),
        ("Who was Napoleon and where was he born?", None),
        ("Thanks!", None),
        ("Is it raining in Paris?", None),
        ("And what is the capital of Peru?", None),
    ],
)
def test_a_follow_up_uses_the_earlier_turns_and_a_new_subject_does_not(index, routed, question, found):
    result = routed({"index": str(index.path), "top_k": 1})[0].ask([*LEAVE, ("user", question)])
    assert found in result.sources[0].text if found else result.action == "abstain"


@pytest.mark.parametrize("question", ["And the deposit?", "What is the deposit?"])
def test_a_follow_up_stays_with_the_document_that_was_named(index, routed, question):
    talk = [("user", "What is the rent in the Harbour Road lease?"), ("assistant", "1250 euros"), ("user", question)]
    assert routed({"index": str(index.path), "top_k": 1})[0].ask(talk).sources[0].source.endswith("road-lease.txt")


def test_a_callers_retriever_is_asked_once_and_keeps_its_order(routed):
    asked, found = [], [Document("The canteen opens at noon."), Document("Part-time employees get a share of leave.")]
    router, _ = routed({}, retrievers={"docs": RunnableLambda(lambda query: asked.append(query) or found)})
    sources = router.ask([*LEAVE, ("user", "And part-time ones?")]).sources
    assert [source.text for source in sources] == [document.page_content for document in found]
    assert sources[0].score < sources[1].score and len(asked) == 1 and "annual leave" in asked[0]
    assert router.ask([*LEAVE, ("user", "Who wrote Dracula?")]).action == "abstain"
    assert asked[1:] == ["Who wrote Dracula?"]


def test_what_is_skipped_is_said_once(routed, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KENROUTE_CACHE", str(tmp_path / "cache"))
    (docs := tmp_path / "docs").mkdir()
    (docs / "a.txt").write_text("The ferry leaves at noon.")
    (docs / "b.doc").write_text("old")
    for _ in range(2):
        assert routed({}, docs=docs)[0].ask("When does the ferry leave?").warnings == ()
    assert caplog.messages == ["skipped docs/b.doc: .doc files are not read; save it as .docx"]


def test_a_version_1_index_gains_keywords_and_is_not_embedded_again(tmp_path):
    old = shutil.copytree(ROOT / "tests" / "formats" / "index-v1", tmp_path / "index")
    owls, unrelated = IndexRetriever(old).search(["What is in n1?", "Who wrote Dracula?"], 1)
    assert owls.passages[0].id == "n1" and unrelated.coverage < 0 and describe_index(old).version == 1
    fingerprint, notes = describe_index(old).fingerprint, tmp_path / "notes.jsonl"
    shutil.copy(old / describe_index(old).data / "passages.jsonl", notes)
    assert build_index([notes], old).embedded == 0
    assert (describe_index(old).version, describe_index(old).fingerprint) == (2, fingerprint)


def test_the_threshold_follows_an_embedder_whose_cosines_are_all_high(tmp_path):
    build_index([ROOT / "examples" / "handbook"], tmp_path / "i", embedder="intfloat/e5-small-v2")
    covered, other = IndexRetriever(tmp_path / "i").search([LEAVE[0][1], "Who wrote Dracula?"], 1)
    assert other.passages[0].score > 0.7 and other.coverage < 0 < covered.coverage
