"""Router and ChatRouter read LangChain's messages in one way."""

from langchain_core.messages import AIMessage, HumanMessage

from kenroute.messages.queries import parse_query


def test_a_turn_keeps_its_providers_state_and_results_may_be_blocks():
    state = {"message": {"reasoning_content": "Hm."}, "calls": {"1": {"signature": "s"}}}
    turn = AIMessage("", tool_calls=[{"id": "1", "name": "f", "args": {}}], additional_kwargs={"kenroute_state": state})
    blocks = [{"type": "tool_result", "tool_use_id": "1", "content": "7"}, {"type": "text", "text": "And?"}]
    _, called, *others = parse_query([HumanMessage("Who?"), turn, HumanMessage(blocks)]).messages
    assert (called.extra, called.tool_calls[0].extra) == (state["message"], {"signature": "s"})
    assert {message.role: message.text for message in others} == {"tool": "7", "user": "And?"}
