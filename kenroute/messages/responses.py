"""The input items and tools of OpenAI's Responses API, in the form of chat completions."""

from typing import Any

from kenroute.messages.fields import Fields, Gaps, image_part, text_part
from kenroute.messages.transcript import PACKED, Transcript
from kenroute.records import Json, ToolCall

OWN_REASONING = "rs_kenroute_"  # starts the id of a reasoning item that no provider made
REPLY_MARK = "_kenroute_of_"  # joins a provider's id for an item, which may be a mere count, to our id for the reply
_CALLS = {"function_call": "function", "custom_tool_call": "custom"}
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
OWN_ITEMS = (*_CALLS, *_OUTPUTS, "reasoning")  # the types that no chat message has
TOOL_LISTS = ("additional_tools", "tool_search_output")  # items that offer more tools
# The assistant's text says what came of these.
_HOSTED_WORK = ("web_search_call", "file_search_call", "code_interpreter_call", "tool_search_call", "mcp_list_tools")
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "tool_search")  # tools
_LONGEST_NAMESPACE = 256  # characters; it is repeated for each of its tools


def conversation(items: list[Any], instructions: str | None = None, gaps: Gaps | None = None) -> list[Json]:
    transcript = Transcript()
    if instructions:
        transcript.add("system", [text_part(instructions)])
    for item in Fields({"input": items}, gaps=gaps).each("input"):
        kind = item.get("type", str) or "message"
        if kind == "message":
            _add_message(transcript, item)
        elif kind in _CALLS:
            name = flat_name(item.get("namespace", str), item.need("name", str))
            arguments = item.get("arguments", str) or item.get("input", str) or ""
            transcript.assistant().calls.append(ToolCall(item.need("call_id", str), name, arguments, _CALLS[kind]))
        elif kind in _OUTPUTS:
            transcript.result(item.need("call_id", str), _parts_under(item, "output"))
        elif kind == "reasoning":
            _add_reasoning(transcript, item)
        else:
            item.pass_by(f"a '{kind[:40]}' item", is_hint=kind in (*TOOL_LISTS, *_HOSTED_WORK))
    return transcript.messages()


def _add_message(transcript: Transcript, message: Fields) -> None:
    role = message.one_of("role", "user", "assistant", "system", "developer")
    parts = _parts_under(message, "content")
    if role != "assistant":
        transcript.add("user" if role == "user" else "system", parts or [text_part("")])
        return
    turn = transcript.assistant()
    if turn.said:
        turn = transcript.assistant(is_new=True)
    for part in parts:
        if part["type"] == "refusal":
            turn.fields["refusal"] = part["refusal"]
        elif part["type"] != "text":
            message.pass_by("an assistant's message that holds more than text")
        elif part["text"]:
            turn.said.append(part["text"])


def _add_reasoning(transcript: Transcript, item: Fields) -> None:
    name = item.get("id", str) or ""
    state = item.get("encrypted_content", str) or ""
    if state.startswith(PACKED):
        transcript.assistant().unpack(state, item)
    elif state or (name and not name.startswith(OWN_REASONING)):
        fields = transcript.assistant().fields
        if not isinstance(fields.get("reasoning_items"), list):
            fields["reasoning_items"] = []
        own = Fields(item.given | {"id": name.partition(REPLY_MARK)[0] or None})
        fields["reasoning_items"].append(own.without())


def _parts_under(item: Fields, name: str) -> list[Json]:
    content = item.need(name, str, list)
    if isinstance(content, str):
        return [text_part(content)]
    return [chat_part(part) | part.only("cache_control", "prompt_cache_breakpoint") for part in item.each(name)]


def chat_part(part: Fields) -> Json:
    match part.given:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return text_part(text)
        case {"type": "refusal", "refusal": str()} | {"type": "input_audio", "input_audio": dict()}:
            return part.only("type", "refusal", "input_audio")
        case {"type": "input_image", "image_url": str(url)}:
            return image_part(url, **part.only("detail"))
        case {"type": "input_file"}:
            return {"type": "file", "file": part.only("file_id", "filename", "file_data", "file_url")}
        case {"type": "input_image", "file_id": str(name)}:
            part.pass_by("an image that OpenAI has stored")
            return {"type": "file", "file": {"file_id": name}}
        case {"type": str(kind)} if kind not in ("input_text", "input_image"):
            part.pass_by(f"a '{kind[:40]}' part")
            return text_part(f"[{kind[:40]}]")
    raise part.error("give input_text with text, input_image with image_url, or input_file")


class Tools:
    """Chat completions have no namespaces, so a tool in one goes by both names, joined."""

    def __init__(self, tools: list[Fields]) -> None:
        self.definitions: list[Json] = []
        self.names: dict[str, Json] = {}  # the namespace and name, by the joined one
        for tool in tools:
            kind = tool.get("type", str) or ""
            if kind == "namespace":
                self._add_namespace(tool)
                continue
            if tool.gaps and kind not in ("function", "custom"):
                tool.pass_by(f"the tool '{kind[:40]}'", is_hint=kind.startswith(_HOSTED))
            self.definitions.append(_nested(tool))

    def _add_namespace(self, group: Fields) -> None:
        namespace = group.need("name", str)
        if len(namespace) > _LONGEST_NAMESPACE:
            raise group.error(f"it may have {_LONGEST_NAMESPACE} characters", "name")
        for tool in group.each("tools"):
            name = tool.need("name", str)
            flat = flat_name(namespace, name)
            self.names[flat] = {"name": name, "namespace": namespace}
            self.definitions.append(_nested(Fields(tool.given | {"name": flat}, tool.place)))


def tool_choice(request: Fields) -> str | Json | None:
    given = request.get("tool_choice", str, dict)
    if not isinstance(given, dict):
        return given
    choice = request.inner("tool_choice")
    if given.get("type") != "allowed_tools":
        return _nested(choice)
    allowed = {"mode": given.get("mode"), "tools": Tools(choice.each("tools")).definitions}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def response_format(form: Fields) -> Json | None:
    return _under_type(form, "json_schema") or None


def _nested(tool: Fields) -> Json:
    """A tool that a provider hosts, such as web_search, stays as it is."""
    kind = tool.get("type", str)
    if kind not in ("function", "custom"):
        return tool.given
    tool.need("name", str)
    nested = _under_type(tool, kind)
    if "format" in nested[kind]:
        nested[kind]["format"] = _under_type(tool.inner("format"), "grammar")
    return nested


def _under_type(fields: Fields, kind: str) -> Json:
    """Chat completions keep the fields of an object of this type under the type's name."""
    if fields.given.get("type") != kind:
        return fields.given
    return {"type": kind, kind: fields.without("type")}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace and namespace != "functions" else name
