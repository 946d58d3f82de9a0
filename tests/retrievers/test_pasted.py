"""What counts as evidence in a prompt."""

import pytest

from kenroute.measures.support.questions import asked
from kenroute.messages.queries import parse_query
from kenroute.retrievers.pasted import pasted_passages

FACT, QUESTION = "The pump weighs 14 kg.", "How heavy is the pump?"


def pasted(*turns):
    return [passage.text for passage in pasted_passages(parse_query(list(turns)))]


@pytest.mark.parametrize(
    "turns",
    [
        [("user", f"Answer from the context.\nContext: {FACT}\nQuestion: {QUESTION}")],
        [("user", f"Question: {QUESTION}\n\nSources:\nIs it blue? No. {FACT}\n\nAnswer:")],
        [("user", f"<documents>\n{FACT}\n</documents>\n{QUESTION}")],
        [("user", f"It is blue and quiet. {FACT}\n\n{QUESTION}")],
        [("user", f"Context: [Document(page_content='Pumps\\n\\n{FACT}')]\n\nQuestion: {QUESTION}")],
        [("system", f"You are a helper. Use what follows.\n\nIt is blue and quiet. {FACT}"), ("user", QUESTION)],
        [("user", f"Context: {FACT}\nQuestion: Is it a pump?"), ("assistant", "Yes."), ("user", QUESTION)],
    ],
)
def test_passages_are_found_where_chains_put_them(turns):
    found = pasted(*turns)
    assert any(FACT in text for text in found) and not any(QUESTION in text for text in found)
    assert asked(turns[-1][1]) == QUESTION


@pytest.mark.parametrize(
    "turns",
    [
        [("user", QUESTION)],
        [("user", f"Which is true?\nA) {FACT}\nB) The pump weighs far more than that.")],
        [("user", "Born in 1564 in Stratford, he wrote many plays. Who was he?")],
        [("system", "You are a tutor. You teach the capitals of Europe. Be kind, and keep it short."), ("user", "Hi")],
        [("user", "My cat is asleep on the desk beside the window."), ("assistant", FACT), ("user", QUESTION)],
    ],
)
def test_instructions_and_talk_are_no_evidence(turns):
    assert pasted(*turns) == []


def test_a_tool_result_is_read_with_the_call_that_asked_for_it():
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    turns = [("user", "Weather?"), {"role": "assistant", "tool_calls": [call]}]
    [passage] = pasted_passages(
        parse_query([*turns, {"role": "tool", "tool_call_id": "1", "content": '{"sky": "grey"}'}])
    )
    assert (passage.source, passage.shown) == ("get_weather", "[get_weather] get weather: city Oslo: sky grey")
