"""A GGUF file gives what the torch engine gives from the checkpoint that it was converted from."""

import json
import subprocess
import sys

import jsonschema
import pytest
from pytest import approx

from kenroute import Router
from kenroute.errors import PolicyError
from kenroute.models.loading.hub import fetch
from tests.cli.test_end_to_end import MODEL, REFERENCE
from tests.models.test_structured import SCHEMA, TOOLS, form
from tests.support.gguf_files import convert

QUESTIONS = ["Who wrote the answer?", "What is the capital of France?", "A long one. " * 30 + "Who?"]
ANY = {"at_least": -1e9}
WHEN = {"internal_confidence": {"at_least": 0}, "first_token_entropy": {"at_least": 0}, "query_logprob": ANY}
VERIFY = {"glu": ANY, "mean_logprob": ANY, "logtoku": ANY, "proxy_glu": ANY, "p_true": {"at_least": 0}}


@pytest.fixture
def router(write_policy, no_trial):
    def build(model, layout="shared", when=WHEN, verify=VERIFY, route=None, **signals):
        routes = [{"name": "r", "model": "m", "when": when, "verify": verify, **(route or {})}]
        generation = {"system": "Answer.", "max_tokens": 6}
        policy = write_policy(
            models={"m": model}, gate={"layout": layout}, generation=generation, signals=signals, routes=routes
        )
        return Router(policy)

    return build


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, "shared") for family in ("llama", "qwen", "gemma", "phi", "granite", "hybrid")] + [("llama", "paper")],
)
def test_answers_signals_and_costs_equal_the_torch_engines(router, checkpoint, tiny_gguf, family, layout):
    options = {"internal_confidence": {"lens": "normed", "locality": 0}}  # every layer and position counts
    ours = router(tiny_gguf(family), layout, **options).ask_many(QUESTIONS)
    theirs = router({"hf": checkpoint(family)}, layout, **options).ask_many(QUESTIONS)
    assert any(set(found.signals) >= {*WHEN, *VERIFY} for found in ours)  # a random model's answer may be blank
    for found, expected in zip(ours, theirs, strict=True):
        assert found.answer == expected.answer and found.usage == expected.usage
        assert found.signals == approx(expected.signals, rel=0.02, abs=2e-3)  # llama.cpp's cache is float16
        assert found.cost.parts == approx(expected.cost.parts)


def test_tools_and_schemas_are_followed(router, tiny_gguf):
    asking = router(tiny_gguf(), verify={"glu": ANY})
    jsonschema.validate(json.loads(asking.ask("Who?", response_format=form(SCHEMA), max_tokens=150).answer), SCHEMA)
    call = asking.ask("Who?", tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=250)
    jsonschema.validate(json.loads(call.tool_calls[0].arguments), SCHEMA)


def test_a_draft_is_dropped_after_its_first_tokens(router, tiny_gguf):
    result = router(tiny_gguf(), verify={"glu": {"at_least": 0}}, route={"verify_after": 2}).ask("Who?")
    assert result.action == "abstain" and result.usage.output_tokens == 2


def test_attention_is_refused_at_load_by_name(router, tiny_gguf):
    with pytest.raises(PolicyError, match="rauq needs .* 'm' cannot give"):
        router(tiny_gguf(), verify={"rauq": {"at_least": 0}})


def test_the_gate_and_the_answer_share_one_prefill(router, tiny_gguf, monkeypatch):
    from kenroute.models.gguf.context import Context

    gated, rows, decode = router(tiny_gguf(), verify={"glu": ANY}), [], Context.decode
    gated.ask("Warm?")
    monkeypatch.setattr(Context, "decode", lambda self, batch: rows.append(len(batch)) or decode(self, batch))
    result = gated.ask(QUESTIONS[1])
    prompt, branches, *steps = rows
    assert 0 < prompt < result.usage.input_tokens  # the system prompt is cached
    assert branches > 1 and steps == [1] * (result.usage.output_tokens - 1)


def test_an_eight_bit_file_stays_near(router, tiny_gguf):
    exact, rough = (router(tiny_gguf(kind=kind)).decide(QUESTIONS[1]).signals for kind in ("F32", "Q8_0"))
    assert rough != exact and rough == approx(exact, abs=0.1)  # its large random weights magnify the rounding


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    return convert(fetch(MODEL["hf"]), tmp_path_factory.mktemp("smollm") / "smollm.gguf", "F16", pre="smollm")


def test_a_real_model_gives_the_authors_values_and_imports_no_torch(smollm, tmp_path, write_policy):
    reference = REFERENCE[:2] + REFERENCE[6:7]
    questions = tmp_path / "questions.jsonl"
    questions.write_text("".join(json.dumps({"question": row[0]}) + "\n" for row in reference))
    route = {"name": "direct", "model": "m", "when": {"internal_confidence": {"at_least": 0}}}
    policy = write_policy(
        models={"m": {"gguf": str(smollm), "threads": 1}},
        generation={"system": "Give only the answer, in a few words.", "max_tokens": 24},
        routes=[route | {"verify": {"glu": ANY, "mean_logprob": ANY}}],
    )
    command = ["-X", "importtime", "-m", "kenroute", "ask", "--input", questions, "--policy", policy, "--json"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-500:]
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "llama_cpp" in modules and not modules & {"torch", "transformers"}
    names = ("internal_confidence", "p_yes", "p_yes_mean", "glu", "mean_logprob")
    for row, line in zip(reference, done.stdout.splitlines(), strict=True):
        found = json.loads(line)
        assert [found["signals"][name] for name in names] == approx(row[1:6], abs=5e-3)
        assert found["usage"]["output_tokens"] == row[6]
