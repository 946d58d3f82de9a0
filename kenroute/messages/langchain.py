"""LangChain's messages, in the form of chat completions. Only a query that holds one imports this."""

from langchain_core.messages import AIMessage, BaseMessage, convert_to_openai_messages

from kenroute.errors import InputError
from kenroute.records import Json

STATE = "kenroute_state"  # in additional_kwargs, which survive being stored and merged


def chat_messages(message: BaseMessage) -> list[Json]:
    """Several, where it holds tool results as blocks."""
    if isinstance(message, AIMessage):
        return [_reply(message)]
    try:
        return convert_to_openai_messages([message])
    except ValueError as error:
        raise InputError(f"a message cannot be read: {str(error)[:300]}") from None


def _reply(message: AIMessage) -> Json:
    """Of another model's message only the text and the calls are kept. Ours also carry their provider's state."""
    state = message.additional_kwargs.get(STATE, {})
    calls = []
    for call in (*message.tool_calls, *message.invalid_tool_calls):
        own = state.get("calls", {}).get(call["id"], {})
        calls.append(own | {"id": call["id"], "function": {"name": call["name"], "arguments": call["args"]}})
    content = str(message.text) or (None if calls else "")
    turn = {"role": "assistant", "content": content, "tool_calls": calls, "name": message.name}
    return state.get("message", {}) | turn
