"""`passage_support` and its citations: the steps by words alone, then the real models behind a router."""

import numpy as np
import pytest
from pytest import approx

from benchmarks.support.upstream import Upstream
from kenroute import ChatRouter, Router
from kenroute.cli.terminal.showing import show_stream
from kenroute.errors import ModelError
from kenroute.measures.metering import in_lockstep
from kenroute.measures.support import questions, swaps
from kenroute.measures.support.checking import Rank, check
from kenroute.measures.support.claims import claims, terms
from kenroute.models.encoders.headed import Reranker
from kenroute.models.encoders.nli import Nli
from kenroute.policies.fingerprints import differences, is_decisive, signal_fingerprint
from kenroute.policies.loading import load_policy
from kenroute.records import Passage
from kenroute.signals.encoders import Judge, RankerSpec
from kenroute.signals.signal import Key
from tests.support.encoders import tiny_encoder

SHOP = Passage("The shop opens at nine. It closes at five. Dogs are not allowed inside.", "shop.pdf", page=2)
LOGS = Passage("Backups are kept for 35 days. Logs are kept for 90 days. Ingrid runs the archive.", "ops.md")
MIXED = "The shop closes at five. It sells excellent bicycles.\n\n- Logs are kept for 90 days."


@pytest.mark.parametrize(
    ("answer", "stated"),
    [
        ("Based on the given passages, it costs 5 euros [1].", ["it costs 5 euros ."]),
        ("Here are the steps:\n1. Open **the lid**.\n2. Press start.", ["Open the lid.", "Press start."]),
        ("I don't know. I hope this helps!", []),
        ("The passages do not mention a price, but it is 12 euros.", ["it is 12 euros."]),
        ("The documents are not signed by the tenant.", ["The documents are not signed by the tenant."]),
        ("...", []),
    ],
)
def test_claims_are_what_an_answer_states_about_its_subject(answer, stated):
    assert [claim.text for claim in claims(answer, "What?")] == stated


def test_a_bare_no_denies_the_question():
    (claim,) = claims("No, they aren't.", "Are dogs allowed?")
    assert (claim.text, claim.denied) == ("dogs allowed.", True)


def test_terms_join_spellings_and_keep_options_apart():
    assert terms("Twelve running dogs") == terms("12 dogs run")
    assert terms("the 3rd of May, LOG_LEVEL") == terms("3 May, log_level")
    assert terms("use -r") != terms("use -R") and "read_timeout" in terms("Set `read_timeout`.")


@pytest.mark.parametrize(
    ("question", "answer", "statement"),
    [
        ("What is the default port?", "8080.", "the default port is 8080."),
        ("When does the ferry leave?", "13:15", "the ferry leave 13:15."),
        ("How many books may a guest borrow?", "3", "a guest borrow 3 books."),
        ("Who approves contracts?", "Legal", "Legal approves contracts."),
        ("Name the capital.", "Tokyo", "Name the capital: Tokyo."),
    ],
)
def test_a_few_words_are_read_with_their_question(question, answer, statement):
    assert questions.is_fragment(answer, question) and questions.answered(question, answer) == statement


def test_rivals_are_values_of_the_same_kind_but_not_aliases():
    assert swaps.rivals("Logs last 35 days.", "Backups: 35 days. Logs: 90 days. Use -k.", terms("logs")) == [
        "Logs last 90 days."
    ]
    assert swaps.rivals("Use --keep.", "-k, --keep Keep the files.", frozenset()) == []


def asked_of_models(answer, passages):
    asked = []

    def judge(requests):
        asked.extend(pair for request in requests for pair in request.pairs)
        return [np.tile([0.5, 0.0], (len(request.pairs), 1)) for request in requests]

    (found,) = in_lockstep([check("What?", answer, passages, 2)], {Judge: judge, Rank: lambda some: [1.0] * len(some)})
    return found, asked


@pytest.mark.parametrize(("answer", "support"), [("It closes at five.", 1), ("The shop closes at 11.", 0)])
def test_a_copied_sentence_and_an_unknown_number_need_no_model(answer, support):
    found, asked = asked_of_models(answer, [SHOP])
    assert not asked and [citation.support for citation in found.citations] == [support]


def test_a_sentence_takes_two_premises_however_long_the_passages_are():
    filler = Passage("The weather was mild that spring. " * 2000)
    found, asked = asked_of_models("dogs must stay outside the shop", [filler, SHOP])
    assert len(asked) == 2 and all("Dogs are not allowed" in premise for premise, _ in asked)
    assert found.citations[0].passage == 1


def test_passages_without_text_support_nothing():
    found, _ = asked_of_models("It closes at five.", [Passage(" \n")])
    assert [citation.supported for citation in found.citations] == [False]


@pytest.fixture
def policy(write_policy):
    def write(server, at_least=0.5, **options):
        verify = {"passage_support": {"at_least": at_least}}
        return write_policy(
            models={"m": {"url": server.url, "name": "large", "parameters": 1}},
            retrievers={"docs": {}},
            signals={"passage_support": options},
            routes=[{"name": "r", "model": "m", "retriever": "docs", "verify": verify}],
        )

    return write


@pytest.mark.parametrize(
    ("question", "right", "wrong"),
    [
        ("When does the shop close?", "The shop closes at five.", "The shop closes at nine."),
        ("When does the shop close?", "At five.", "The shop closes at five. It sells excellent bicycles."),
        ("How long are backups kept?", "35 days", "Backups are kept for 90 days."),
        ("Are dogs allowed inside the shop?", "No.", "Dogs are allowed inside."),
        ("Who runs the archive?", "Ingrid", "The shop opens at nine."),
        ("How long are logs kept?", "90 days", "I don't know."),
    ],
)
def test_only_a_supported_answer_to_the_question_is_verified(policy, question, right, wrong):
    with Upstream(right, wrong) as server:
        router = Router.from_yaml(policy(server))
        first, second = (router.ask(question, documents=[SHOP, LOGS]) for _ in range(2))
    assert first.verified and [citation.text for citation in first.citations] == [right]
    assert second.action == "abstain" and second.citations == ()


def test_relevance_can_be_turned_off_and_reads_a_follow_up_after_its_question(policy):
    with Upstream("It closes at five.") as server:
        assert Router.from_yaml(policy(server, relevance=None)).ask("Who runs the archive?", documents=[SHOP]).verified
        turns = [("user", "When does the shop close?"), ("assistant", "Pardon?"), ("user", "Can you tell me that?")]
        chat = [{"role": role, "content": text} for role, text in turns]
        assert Router.from_yaml(policy(server)).ask(chat, documents=[SHOP]).verified


def test_each_sentence_is_cited_or_marked_in_python_and_the_terminal(policy, capsys):
    with Upstream(MIXED) as server:
        result = Router.from_yaml(policy(server, 0)).ask("When does the shop close?", documents=[SHOP, LOGS])
    assert [(c.supported, c.source, c.page, c.quote) for c in result.citations] == [
        (True, "shop.pdf", 2, "It closes at five."),
        (False, "", None, ""),
        (True, "ops.md", None, "Logs are kept for 90 days."),
    ]
    for citation in result.citations:
        assert MIXED[citation.start : citation.end] == citation.text
        assert not citation.supported or citation.quote in result.sources[citation.passage].text
    show_stream([result], every_step=False)
    assert capsys.readouterr().out.splitlines()[:3] == [
        '  source for "The shop closes at five.": shop.pdf, page 2',
        '    "It closes at five."',
        '  not supported: "It sells excellent bicycles."',
    ]


@pytest.mark.parametrize("streamed", [False, True])
def test_langchain_gets_standard_citations_and_plain_content(policy, streamed):
    with Upstream(MIXED) as server:
        model = ChatRouter(policy=str(policy(server, 0))).bind(documents=[SHOP, LOGS])
        first, *rest = model.stream("When does it close?") if streamed else [model.invoke("When does it close?")]
    message = sum(rest, first)
    (block,) = message.content_blocks
    cited, marked, _ = block["annotations"]
    assert message.content == block["text"] == MIXED
    assert (cited["type"], cited["title"], cited["extras"]["page"]) == ("citation", "shop.pdf", 2)
    assert MIXED[marked["value"]["start_index"] : marked["value"]["end_index"]] == "It sells excellent bicycles."


def test_a_sentence_too_long_for_the_model_is_read_whole(policy, tmp_path, monkeypatch):
    seen, row = [], Nli.row
    monkeypatch.setattr(Nli, "row", lambda self, pair: (seen.append(pair), row(self, pair))[1])
    with Upstream("cat " * 200 + "omega") as server:
        router = Router.from_yaml(policy(server, 0, nli={"hf": str(tiny_encoder(tmp_path))}))
        assert router.ask("Who?", documents=["Dog. " * 600 + "x " * 190 + "cat omega zeta"]).verified
    assert any(premise.endswith("zeta") and claim.endswith("omega") for premise, claim in seen)


def test_the_ranker_reads_all_of_a_long_text_as_transformers_would(tmp_path):
    from transformers import AutoTokenizer

    folder = str(tiny_encoder(tmp_path, id2label={0: "relevant"}))
    ranker = Reranker(RankerSpec(hf=folder))
    rows = ranker.rows("dog?", "cat " * 600 + "runs")
    tokens = [ranker.tokenizer.id_to_token(token) for token in rows[1].ids]
    assert len(rows) == 2 and tokens[:4] == ["[CLS]", "dog", "?", "[SEP]"] and tokens[-2] == "runs"
    expected = ranker.model(**AutoTokenizer.from_pretrained(folder)("dog?", "cat", return_tensors="pt")).logits
    assert ranker.relevance(ranker.rows("dog?", "cat")) == approx(expected.sigmoid()[0].numpy(), abs=1e-5)
    with pytest.raises(ModelError, match="takes a reranker"):
        Reranker(RankerSpec(hf=str(tiny_encoder(tmp_path / "nli"))))


def test_only_what_was_fitted_on_the_first_method_is_void():
    policy = load_policy("documents-only")
    for name, voided in (("passage_support", ["method"]), ("passage_overlap", [])):
        now = signal_fingerprint(policy, Key(name, "grounded"), None)
        stored = {part: value for part, value in now.items() if part != "method"}
        assert list(differences(stored, now)) == list(differences(now, stored)) == voided
        assert not differences({}, now) and not differences(now, now)
    assert is_decisive("method")
