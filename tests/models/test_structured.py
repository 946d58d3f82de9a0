"""Tools, JSON and thinking on local models. A random model obeys nothing but the grammar."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, create_model

from kenroute import ChatRouter, Router
from kenroute.errors import Unsupported
from kenroute.messages.queries import Message, Settings
from kenroute.models.backend import Capture
from kenroute.models.chat.reply import ReplyText
from kenroute.models.chat.tools import instructed
from tests.models.test_engine import backend, prompt

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {
        "size": {"enum": ["S", "M", "L"]},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"type": "string", "maxLength": 4},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["size", "count", "note", "flags"],
}
TOOLS = tuple({"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("order", "cancel"))


def form(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@pytest.mark.parametrize("family", ["llama", "gemma", "hybrid"])
def test_every_sampled_reply_fits_its_schema(tiny, family):
    settings = {"response_format": form(SCHEMA), "temperature": 1.5}
    answers = backend(tiny(family)).generate([prompt("Who?", 150, settings, seed=seed) for seed in range(4)])
    for answer in answers:
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert len({answer.text for answer in answers}) > 1


def test_signals_read_the_logits_from_before_the_mask(tiny):
    tier, capture = backend(tiny()), Capture(logprobs=True)
    asked = prompt("Who?", 150, {"response_format": form({"const": "yes"})}, capture=capture)
    (answer,) = tier.generate([asked])
    (unconstrained,) = tier.engine.run([tier.engine.force(tier.ids(asked), None, answer.tokens, capture, asked.call)])
    assert answer.text == '"yes"' and answer.logprobs.mean() < -3
    np.testing.assert_allclose(answer.logprobs, unconstrained.logprobs, atol=1e-3)


@pytest.mark.parametrize(
    ("choice", "names"),
    [("required", {"order", "cancel"}), ({"type": "function", "function": {"name": "cancel"}}, {"cancel"})],
)
def test_a_call_that_is_required_is_made_and_never_streamed_as_text(tiny, choice, names):
    settings, shown = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "stop": ('"',)}, []
    (answer,) = backend(tiny()).generate([prompt("Who?", 250, settings, on_text=shown.append)])
    (call,) = answer.tool_calls
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    assert call.name in names and (answer.text, answer.finish_reason, shown) == ("", "tool_calls", [])


def test_a_call_that_is_cut_off_is_no_call(tiny):
    (answer,) = backend(tiny()).generate([prompt("Who?", 30, {"tools": TOOLS, "tool_choice": "required"})])
    assert (answer.tool_calls, answer.text, answer.finish_reason) == ((), "", "length")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"response_format": form({"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}})}, "schema"),
        ({"response_format": {"type": "grammar"}}, "json_schema"),
        ({"tools": ({"type": "web_search"},)}, "only tools of the form"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "one of the tools"),
    ],
)
def test_what_cannot_be_followed_is_refused_before_loading(tiny, settings, cause):
    tier = backend(tiny())
    refusal = tier.refusal(prompt("Who?", settings=settings))
    assert isinstance(refusal, Unsupported) and cause in str(refusal) and tier._engine is None


def test_pydantics_sets_and_paths_are_taken(tiny):
    schema = create_model("Files", sizes=(set[int], ...), place=(Path, ...)).model_json_schema()
    assert backend(tiny()).refusal(prompt("Who?", settings={"response_format": form(schema)})) is None


def test_thinking_is_kept_from_the_stream_and_from_stop_strings():
    shown = []
    reply = ReplyText(Settings(stop=(".",)), "Who?", shown.append)
    for piece in ["<th", "ink>It is Stoker.", "</think>", "\n\nBram", " Stoker", ". He"]:
        reply.add(piece)
    assert ("".join(shown), reply.thinking, reply.met_stop) == ("Bram Stoker", "It is Stoker.", True)


class Person(BaseModel):
    """A person who is named in the text."""

    name: str
    age: int


def test_langchain_gets_structured_output_with_no_key(write_policy):
    llm = ChatRouter(policy=write_policy(models={"m": {"hf": SMALL}}, routes=[{"name": "direct", "model": "m"}]))
    for method in ("json_schema", "function_calling"):
        person = llm.with_structured_output(Person, method=method).invoke("Maria is 34 years old.")
        assert person == Person(name="Maria", age=34)


def test_a_doubtful_call_escalates(tiny, write_policy):
    floors = {"strict": -1, "lax": -20}
    routes = [{"name": n, "model": "m", "verify": {"mean_logprob": {"at_least": at}}} for n, at in floors.items()]
    with Router(write_policy(models={"m": {"hf": tiny()}}, routes=routes)) as router:
        result = router.ask("Order two.", tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)
    assert [step.outcome for step in result.steps] == ["rejected", "accepted"]
    assert result.tool_calls[0].name == "order"


@pytest.mark.parametrize("as_tool", [False, True])
def test_the_model_is_told_the_form_of_date_that_it_will_be_held_to(as_tool):
    def told(schema):
        tool = {"type": "function", "function": {"name": "book", "parameters": schema}}
        settings = Settings(tools=(tool,)) if as_tool else Settings(response_format=form(schema))
        return " ".join(turn.text for turn in instructed([Message("user", "19 May")], settings, list_tools=False))

    dated = told({"type": "object", "properties": {"day": {"type": "string", "format": "date"}}})
    assert "YYYY-MM-DD." in dated and "HH:MM" not in dated and "YYYY" not in told(SCHEMA)
