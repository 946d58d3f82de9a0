"""A result's citations, as each API's client reads them."""

from dataclasses import replace

import pytest

from kenroute.records import Citation, Passage
from kenroute.router import router
from tests.serving.harness import ASK

ANSWER = "The rent is 900. It never rises."
SOURCES = (Passage("Other things.", "other.txt"), Passage("Rent: 900 a month.", "leases/mill street.pdf", page=3))
CITATIONS = (
    Citation("The rent is 900.", 0, 16, True, 0.9, 1, "leases/mill street.pdf", 3, "Rent: 900 a month."),
    Citation("It never rises.", 17, 32, False, 0.1),
)
pytestmark = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def client(scripted, monkeypatch):
    """The check that makes citations has tests of its own."""
    plain = router.outcome_of
    monkeypatch.setattr(
        router, "outcome_of", lambda *given: replace(plain(*given), sources=SOURCES, citations=CITATIONS)
    )
    return scripted(ANSWER)


def test_chat_completions(client, stream):
    if stream:
        with client.openai.chat.completions.stream(**ASK) as events:
            reply = events.get_final_completion()
    else:
        reply = client.chat()
        assert [citation["supported"] for citation in reply.kenroute["citations"]] == [True, False]
    [cited] = [annotation.url_citation for annotation in reply.choices[0].message.annotations]
    assert ANSWER[cited.start_index : cited.end_index] == "The rent is 900."
    assert (cited.url, cited.title) == ("leases/mill%20street.pdf#page=3", "leases/mill street.pdf, page 3")


def test_responses(client, stream):
    if stream:
        with client.openai.responses.stream(model="any", input="Rent?") as events:
            [cited] = [event.annotation for event in events if event.type == "response.output_text.annotation.added"]
    else:
        [cited] = client.openai.responses.create(model="any", input="Rent?").output[0].content[0].annotations
    assert (cited.type, cited.filename, cited.index) == ("file_citation", "leases/mill street.pdf", 16)


def test_messages(client, stream):
    if stream:
        with client.anthropic.messages.stream(**ASK, max_tokens=50) as events:
            [block] = events.get_final_message().content
    else:
        [block] = client.anthropic.messages.create(**ASK, max_tokens=50).content
    [cited] = block.citations
    assert (block.text, cited.cited_text, cited.search_result_index) == (ANSWER, "Rent: 900 a month.", 1)
