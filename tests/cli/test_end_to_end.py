"""SmolLM2-135M-Instruct through the command line, against values from the two papers' authors' own code."""

import json

import pytest

from tests.support.commands import kenroute

MODEL = {"hf": "HuggingFaceTB/SmolLM2-135M-Instruct"}
# The query; internal_confidence, p_yes, p_yes_mean (tigerchen52/query_level_uncertainty);
# glu, mean_logprob, steps (qcri/GLU)
REFERENCE = [
    ("What is the capital of France?", 0.6705, 0.586609, 0.635844, -0.013523, -0.049553, 8),
    ("Who wrote the novel Dracula?", 0.660115, 0.7121, 0.638793, -0.181555, -0.337567, 22),
    ("What is 17 times 23?", 0.80194, 0.912962, 0.633633, -0.075692, -0.299812, 24),
    ("Which planet is closest to the Sun?", 0.55978, 0.408659, 0.632402, -0.152402, -0.450238, 24),
    (
        "In which year did the Treaty of Kiel end the Danish rule of Norway?",
        0.772409,
        0.756815,
        0.639286,
        -0.078573,
        -0.302643,
        19,
    ),
    ("Why is the sky blue?", 0.586169, 0.549115, 0.628724, -0.183435, -0.775267, 24),
    ("Wie heißt die Hauptstadt von Österreich?", 0.857726, 0.911221, 0.644428, -0.12097, -0.844905, 6),
    ("hi", 0.613205, 0.593433, 0.628202, -0.13404, -0.891157, 20),
]


@pytest.fixture
def job(tmp_path, write_policy):
    questions = tmp_path / "questions.jsonl"
    questions.write_text("".join(json.dumps({"question": row[0]}) + "\n" for row in REFERENCE))
    route = {"name": "direct", "model": "m", "when": {"internal_confidence": {"at_least": 0}}}
    policy = write_policy(
        models={"m": MODEL},
        generation={"system": "Give only the answer, in a few words.", "max_tokens": 24},
        routes=[route | {"verify": {"glu": {"at_least": -9}, "mean_logprob": {"at_least": -9}}}],
    )
    return "--input", questions, "--policy", policy, "--json"


def test_decide_gives_the_authors_internal_confidence(job):
    for row, found in zip(REFERENCE, kenroute("decide", *job).rows, strict=True):
        values = [found["signals"][name] for name in ("internal_confidence", "p_yes", "p_yes_mean")]
        assert values == pytest.approx(row[1:4], abs=1e-4)


def test_ask_gives_the_authors_glu(job):
    rows = kenroute("ask", *job).rows
    assert rows[0]["answer"] == "The capital of France is Paris."
    for row, found in zip(REFERENCE, rows, strict=True):
        assert [found["signals"]["glu"], found["signals"]["mean_logprob"]] == pytest.approx(row[4:6], abs=1e-3)
        assert found["usage"]["output_tokens"] == row[6]


def test_ask_answers_from_documents_and_cites_them(tmp_path, write_policy):
    (tmp_path / "office.md").write_text("# Office\n\nThe office cat is named Biscuit.\n")
    policy = write_policy(models={"m": MODEL}, generation={"max_tokens": 24}, routes=[{"name": "direct", "model": "m"}])
    done = kenroute("ask", "What is the office cat named?", "--policy", policy, "--docs", tmp_path / "office.md")
    assert done.code == 0 and "Biscuit" in done.out and "source: office.md" in done.out
