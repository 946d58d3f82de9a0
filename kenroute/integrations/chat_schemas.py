"""Tools and structured output for ChatRouter."""

from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.output_parsers.openai_tools import JsonOutputKeyToolsParser, PydanticToolsParser
from langchain_core.outputs import ChatGeneration
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass

from kenroute.errors import InputError, suggest
from kenroute.integrations.chat_messages import Abstained
from kenroute.records import Json


def openai_tool_choice(choice: Any, tools: list[Json]) -> Any:
    if choice is True or choice == "any":
        return "required"
    if not isinstance(choice, str) or choice in ("auto", "none", "required"):
        return choice or None
    names = [tool["function"]["name"] for tool in tools if "function" in tool]
    if choice not in names:
        raise InputError(f"tool_choice '{choice}' is not among the tools; {suggest(choice, names)}")
    return {"type": "function", "function": {"name": choice}}


def json_schema_format(schema: Any, strict: bool | None = None) -> Json:
    function = dict(convert_to_openai_tool(schema, strict=strict)["function"])
    function["schema"] = function.pop("parameters", {})
    return {"type": "json_schema", "json_schema": function}


def parse_structured(message: AIMessage, schema: Any, method: str) -> Any:
    """The object in a whole reply. Never None, and never the guessed ending of a cut one."""
    metadata = message.response_metadata
    if metadata["kenroute"]["action"] == "abstain" or metadata["finish_reason"] == "content_filter":
        error = Abstained(f"no structured output was given: {message.text}")
        error.raw_message = message
        raise error
    if metadata["finish_reason"] == "length":
        raise OutputParserException("the answer was cut off; raise max_tokens", llm_output=message.text)
    typed = isinstance(schema, type) and is_basemodel_subclass(schema)
    parser: Any
    if method != "function_calling":
        parser = PydanticOutputParser(pydantic_object=schema) if typed else JsonOutputParser()
    elif typed:
        parser = PydanticToolsParser(tools=[schema], first_tool_only=True)
    else:
        name = convert_to_openai_tool(schema)["function"]["name"]
        parser = JsonOutputKeyToolsParser(key_name=name, first_tool_only=True)
    parsed = parser.parse_result([ChatGeneration(message=message)])
    if parsed is None:
        advice = "the model made no valid call to the schema's tool; try method='json_schema' or another model"
        raise OutputParserException(advice, llm_output=message.text)
    return parsed
