"""Whatever schema a caller writes, its check is right or ends."""

import asyncio
import json
import threading

import pytest
from jsonschema import Draft202012Validator

from kenroute.cascades import contract, schemas
from kenroute.messages.queries import Settings

NODE = {"$ref": "#/$defs/node"}
OPERATORS = [{"type": "object", "properties": {"left": NODE, "op": {"const": op}}} for op in "+-*/"]
TREE = NODE | {"$defs": {"node": {"anyOf": [*OPERATORS, {"type": "number"}]}}}
RUNAWAY, BAIT = "^(a|a)+$", "a" * 60 + "!"


def asking(schema):
    return Settings(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def fault(schema, value):
    return contract.broken(asking(schema), json.dumps(value), ())


@pytest.mark.parametrize(("leaf", "fits"), [(1, True), ("one", False)])
def test_a_deep_tree_gets_a_verdict(leaf, fits):
    for _ in range(30):
        leaf = {"left": leaf, "op": "/"}
    assert fault(TREE, leaf) == (None if fits else "the answer does not fit its schema (at anyOf)")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": RUNAWAY}, BAIT),
        ({"items": {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": RUNAWAY}}, [BAIT]),
        ({"patternProperties": {RUNAWAY: {}}}, {BAIT: 1}),
        ({"additionalProperties": False, "patternProperties": {RUNAWAY: {}}}, {BAIT: 1}),
        ({"unevaluatedProperties": False, "patternProperties": {RUNAWAY: {}}}, {BAIT: 1}),
        ({"pattern": "((a{999}){999}){999}"}, "a"),
    ],
)
def test_a_check_that_would_not_end_never_passes(schema, value, monkeypatch):
    monkeypatch.setattr(schemas, "SECONDS", 0.05)
    assert "could not be checked in time" in fault(schema, value)


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {}}, "patternProperties": {"^x": {"type": "integer"}}, "additionalProperties": False},
        {"additionalProperties": {"type": "string"}},
        {"uniqueItems": True},
        {"properties": {"a": {}}, "unevaluatedProperties": False},
        {"pattern": r"^(?!x)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"},
    ],
)
def test_verdicts_are_the_librarys_own(schema):
    values = [{"a": 1}, {"x1": 1}, {"x1": "s"}, {"b": "s"}, [1, True], [{"a": 1}, {"a": 1}], "x"]
    for value in [*values, "12345678-1234-1234-1234-123456789abc"]:
        assert (fault(schema, value) is None) == Draft202012Validator(schema).is_valid(value), value


async def test_the_event_loop_runs_during_a_check(monkeypatch):
    has_run = threading.Event()
    monkeypatch.setattr(schemas, "broken_rule", lambda *_: None if has_run.wait(10) else "blocked")
    asyncio.get_running_loop().call_soon(has_run.set)
    assert await contract.abroken(asking(TREE), "1", (), "stop") is None
