"""The input items and tools of OpenAI's Responses API, in the form of chat completions."""

from typing import Any, Literal

from pydantic import Field

from kenroute.records import ToolCall
from kenroute.serving.apis.turns import Turns, is_packed
from kenroute.serving.apis.wire import Json, Part, checked, without_nulls
from kenroute.serving.failures import FieldError

OWN_REASONING = "rs_kenroute_"  # starts the id of a reasoning item that no provider made
REPLY_MARK = "_kenroute_of_"  # joins a provider's id for an item, which may be a mere count, to our id for the reply
_CALLS = {"function_call": "function", "custom_tool_call": "custom"}
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


class _Typed(Part):
    type: str = "message"


class _Message(Part):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Any]


class _Call(Part):
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""


class _Output(Part):
    call_id: str
    output: str | list[Any]


class _Reasoning(Part):
    id: str = ""
    encrypted_content: str = ""


class _Named(Part):
    type: str
    name: str


class _Namespace(_Named):
    name: str = Field(max_length=256)  # it is repeated for each of its tools
    tools: list[Any]


def conversation(instructions: str, items: list[Any]) -> list[Json]:
    turns = Turns()
    if instructions:
        turns.add("system", [{"type": "text", "text": instructions}])
    for number, item in enumerate(items):
        place = f"input.{number}"
        kind = checked(_Typed, item, place).type
        if kind == "message":
            _add_message(turns, checked(_Message, item, place), f"{place}.content")
        elif kind in _CALLS:
            call = checked(_Call, item, place)
            name = _flat_name(call.namespace, call.name)
            turns.call(ToolCall(call.call_id, name, call.arguments or call.input, _CALLS[kind]).to_openai())
        elif kind in _OUTPUTS:
            output = checked(_Output, item, place)
            turns.result(output.call_id, _parts(output.output, f"{place}.output"))
        elif kind == "reasoning":
            reasoning = checked(_Reasoning, item, place)
            if is_packed(reasoning.encrypted_content):
                turns.unpack(reasoning.encrypted_content, place)
            elif reasoning.encrypted_content or (reasoning.id and not reasoning.id.startswith(OWN_REASONING)):
                turn = turns.assistant()
                if not isinstance(turn.get("reasoning_items"), list):
                    turn["reasoning_items"] = []
                own_id = reasoning.id.partition(REPLY_MARK)[0] or None
                turn["reasoning_items"].append(without_nulls(item | {"id": own_id}))
        else:
            raise FieldError(place, f"{place}: a '{kind[:40]}' item is not supported; send what it says as a message")
    return turns.messages()


def _add_message(turns: Turns, message: _Message, place: str) -> None:
    parts = _parts(message.content, place)
    if message.role != "assistant":
        turns.add("user" if message.role == "user" else "system", parts)
        return
    if turns.has_said:
        turns.add("assistant", [])
    turns.assistant()
    for part in parts:
        if part["type"] == "refusal":
            turns.assistant()["refusal"] = part["refusal"]
        elif part["type"] == "text":
            turns.say(part["text"])
        else:
            raise FieldError(place, f"{place}: an assistant's message holds only text; send the rest as the user's")


def _parts(content: str | list[Any], place: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [_part(part, f"{place}.{index}") for index, part in enumerate(content)]


def _part(given: Any, place: str) -> Json:
    part: Json
    match given:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            part = {"type": "text", "text": text}
        case {"type": "refusal", "refusal": str(text)}:
            part = {"type": "refusal", "refusal": text}
        case {"type": "input_image", "image_url": str(url)}:
            part = {"type": "image_url", "image_url": without_nulls({"url": url, "detail": given.get("detail")})}
        case {"type": "input_file"}:
            names = ("file_id", "filename", "file_data", "file_url")
            part = {"type": "file", "file": without_nulls({name: given.get(name) for name in names})}
        case {"type": "input_audio", "input_audio": dict(audio)}:
            part = {"type": "input_audio", "input_audio": audio}
        case _:
            raise FieldError(place, f"{place}: give input_text with text, input_image with image_url, or input_file")
    return part | without_nulls({name: given.get(name) for name in ("cache_control", "prompt_cache_breakpoint")})


class Tools:
    """Chat completions have no namespaces, so a tool in one goes by both names, joined."""

    def __init__(self, given: list[Any]) -> None:
        self.definitions: list[Json] = []
        self._names: dict[str, Json] = {}
        for number, tool in enumerate(given):
            place = f"tools.{number}"
            if checked(_Typed, tool, place).type != "namespace":
                self.definitions.append(_nested(tool, place))
                continue
            space = checked(_Namespace, tool, place)
            for index, inner in enumerate(space.tools):
                name = checked(_Named, inner, f"{place}.tools.{index}").name
                flat = _flat_name(space.name, name)
                self._names[flat] = {"name": name, "namespace": space.name}
                self.definitions.append(_nested(inner | {"name": flat}, place))

    def names_of(self, call: ToolCall) -> Json:
        return self._names.get(call.name, {"name": call.name})


def tool_choice(given: str | Json | None) -> str | Json | None:
    if not isinstance(given, dict):
        return given
    if given.get("type") == "allowed_tools":
        allowed = Tools(checked(_Namespace, {"name": "", **given}, "tool_choice").tools).definitions
        return {"type": "allowed_tools", "allowed_tools": {"mode": given.get("mode"), "tools": allowed}}
    return _nested(given, "tool_choice")


def response_format(given: Any) -> Any:
    if isinstance(given, dict) and given.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": without_nulls(given | {"type": None})}
    return given


def _nested(tool: Json, place: str) -> Json:
    """A tool that a provider hosts, such as web_search, stays as it is."""
    if tool.get("type") not in ("function", "custom"):
        return tool
    kind, fields = checked(_Named, tool, place).type, without_nulls(tool | {"type": None})
    if isinstance(form := fields.get("format"), dict) and form.get("type") == "grammar":
        fields["format"] = {"type": "grammar", "grammar": without_nulls(form | {"type": None})}
    return {"type": kind, kind: fields}


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
