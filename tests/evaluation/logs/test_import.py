"""The files in written/ come from the tools themselves, run against a loopback server, less paths and bulky metadata:

LiteLLM 1.108, langsmith 0.18 with LangChain's tracer and its OpenAI wrapper, OpenTelemetry's OpenAI instrumentation
2.4b0, promptfoo 0.121, Inspect 0.3 and lm-eval 0.4. Batch and Langfuse files are written here, from their docs.
"""

import csv
import gzip
import io
import json
import tracemalloc
from pathlib import Path

import pytest

from kenroute.errors import InputError
from kenroute.evaluation.sources.logs.importing import import_logs, rows_in
from kenroute.evaluation.sources.questions.rows import read_rows
from kenroute.evaluation.sources.reading import files, lines
from tests.support.commands import kenroute

WRITTEN = Path(__file__).parent / "written"
DRACULA, PORTUGAL = "Who wrote Dracula?", "What is the capital of Portugal?"
ANSWERS = {DRACULA: ["Bram Stoker", "Bram Stoker"], PORTUGAL: ["Lisbon", "Porto"]}  # of gpt-4o and gpt-4o-mini


def asked(row):
    return row.query if isinstance(row.query, str) else row.query[-1]["content"]


def chat(question):
    return [{"role": "user", "content": question}]


def reply(text, model="m", **more):
    choice = {"message": {"role": "assistant", "content": text}, **more}
    return {"model": model, "choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}


def call(question, answer, model="m", **more):
    return {"model": model, "messages": chat(question), "response": reply(answer), "response_cost": 0.5, **more}


def answers(rows):
    return [(asked(row), {model: logged.answer for model, logged in row.outcomes.items()}) for row in rows]


@pytest.mark.parametrize(
    "name, has, skipped",
    [
        ("litellm.jsonl", "system tokens cached cost tools", {"failed": 1, "cache": 1, "redacted": 1}),
        ("litellm-spend.jsonl", "system tokens cached cost tools", {"cut short": 1, "cache": 1, "redacted": 1}),
        ("langsmith-langchain.jsonl", "system tokens cached tools", {"failed": 1}),
        ("langsmith-openai.jsonl", "system tokens cached tools", {"failed": 1}),
        ("otlp.jsonl", "system tokens", {"failed": 1, "tool definitions": 1}),
        ("otel-console.json", "system tokens", {"failed": 1, "tool definitions": 1}),
        ("promptfoo.json", "tokens cached cost grades", {"failed": 2}),
        ("inspect", "system tokens cached grades", {"failed": 2}),
        ("lm-eval", "grades", {"copies": 4}),
    ],
)
def test_what_the_tools_wrote(imported, name, has, skipped):
    rows = {asked(row): row for row in imported(WRITTEN / name)}
    for question, said in ANSWERS.items():
        row = rows[question]
        large, mini = (row.outcomes[model] for model in sorted(row.outcomes))
        assert [model.rpartition(":")[2] for model in sorted(row.outcomes)] == ["gpt-4o", "gpt-4o-mini"]
        assert [large.answer, mini.answer] == said
        assert (row.query[0] == {"role": "system", "content": "Be brief."}) == ("system" in has)
        assert (large.input_tokens, large.output_tokens) == ((20, 7) if "tokens" in has else (None, None))
        assert (large.cached_tokens, large.reasoning_tokens) == ((4, 2) if "cached" in has else (None, None))
        assert large.cost == (pytest.approx(0.000115) if "cost" in has else None)
        assert [large.correct, mini.correct] == ([True, question == DRACULA] if "grades" in has else [None, None])
        assert row.answers == (tuple(said[:1]) if "grades" in has else ())
    if "tools" in has:
        row = rows["What is the weather in Oslo?"]
        assert row.settings["tools"][0]["function"]["name"] == "weather"
        assert row.outcomes["gpt-4o"].tool_calls == [{"name": "weather", "arguments": '{"city": "Oslo"}'}]
    found = imported.summary["skipped"]
    assert {word: n for word in skipped for why, n in found.items() if word in why} == skipped
    assert len(found) == len(skipped) and not {"Fail now", "secret"} & rows.keys()


def test_a_test_without_assertions_has_no_grade(imported):
    [row] = [row for row in imported(WRITTEN / "promptfoo.json") if row.query == "No assertion"]
    assert [logged.correct for logged in row.outcomes.values()] == [None, None]


def test_lm_eval_by_another_filter(imported):
    rows = imported(WRITTEN / "lm-eval", score="exact_match,first-word")
    assert [row.outcomes["gpt-4o"].correct for row in rows] == [False, True]


def opened(records):
    return [
        one | {"response": json.loads(one["response"])} if isinstance(one["response"], str) else one for one in records
    ]


def as_table(records, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for one in records for key in one)), delimiter=delimiter)
    writer.writeheader()
    writer.writerows({k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in r.items()} for r in records)
    return text.getvalue()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text, records: gzip.compress(text.encode()),
        lambda text, records: ("\n" + text.replace("\n", "\r\n")).encode("utf-8-sig"),
        lambda text, records: text.encode("utf-16"),
        lambda text, records: text.encode("utf-16-le"),
        lambda text, records: json.dumps({"trace": {"id": "t", "scores": [1]}, "observations": records}, indent=1),
        lambda text, records: text[40:].partition("\n")[0] + "\n" + text + '{"cut": ',
        lambda text, records: json.dumps(records, indent=2).replace('"spend"', '"ratio": NaN, "spend"'),
        lambda text, records: json.dumps({"total": 12345, "data": records}),
        lambda text, records: as_table(records),
        lambda text, records: as_table([one | {"user": "René"} for one in records]).encode("cp1252"),
        lambda text, records: as_table(
            [{k: repr(v) if k == "response" else v for k, v in r.items()} for r in opened(records)]
        ),
        lambda text, records: json.dumps({k: dict(enumerate(one.get(k) for one in records)) for k in records[0]}),
        lambda text, records: "".join(json.dumps(line) + "\n" for line in text.splitlines()),
        lambda text, records: "Spend in May\n\n" + as_table(records, ";"),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(imported, saved):
    clean, text = imported(WRITTEN / "litellm-spend.jsonl"), (WRITTEN / "litellm-spend.jsonl").read_text()
    assert imported(saved(text, [json.loads(line) for line in text.splitlines()])) == clean


def test_values_may_straddle_the_buffer(imported, monkeypatch):
    clean = imported(WRITTEN / "promptfoo.json")
    monkeypatch.setattr(files, "CHUNK", 7)
    assert imported(WRITTEN / "promptfoo.json") == clean


def request(name, question, model="m"):
    return {"custom_id": name, "url": "/v1/chat/completions", "body": {"model": model, "messages": chat(question)}}


def result(name, answer, model="m", status=200):
    return {"custom_id": name, "response": {"status_code": status, "body": reply(answer, model)}, "error": None}


def test_batch_files_join_on_custom_id(imported):
    requests = [request(name, name.upper()) for name in "abcde"]
    expired = {"custom_id": "d", "response": None, "error": {"code": "batch_expired"}}
    results = [result("b", "2"), result("c", "", status=429), expired, result("a", "1"), result("z", "9")]
    assert answers(imported(results, requests)) == [("A", {"m": "1"}), ("B", {"m": "2"})]
    assert sorted(imported.summary["skipped"].values()) == [1, 1, 2]
    assert answers(imported(requests[:1])) == [("A", {})]
    with pytest.raises(InputError, match="add the input file"):
        imported(results)


def test_batches_that_reuse_a_custom_id_are_told_apart_or_left_out(imported):
    requests = [request("1", "A", "gpt-4o"), request("1", "B", "gpt-4o-mini"), request("2", "C"), request("2", "D")]
    rows = imported(requests, [result("1", "b", "gpt-4o-mini-2024"), result("1", "a", "gpt-4o"), result("2", "?")])
    assert answers(rows) == [("A", {"gpt-4o": "a"}), ("B", {"gpt-4o-mini-2024": "b"})]
    assert "several prompts share" in imported.notes[0]


def generation(number, trace, **more):
    return {
        "id": f"o{number}",
        "trace_id": trace,
        "type": "GENERATION",
        "provided_model_name": "m",
        "input": json.dumps(chat(f"q{number}")),
        "output": json.dumps({"role": "assistant", "content": "a"}),
        "usage_details": {"input": 6, "input_cached_tokens": 4, "output": 3, "total": 13},
        "total_cost": 0.25,
        **more,
    }


def score(name, value, trace, observation=None):
    return {"name": name, "value": value, "trace_id": trace, "observation_id": observation}


def test_langfuse_scores_join_by_observation_or_by_a_trace_with_one_call(imported):
    observations = [generation(1, "t1", output='{"answer": 3}'), generation(2, "t2"), generation(3, "t2")]
    observations += [generation(4, "t4", level="ERROR"), {"id": "s", "trace_id": "t1", "type": "SPAN"}]
    scores = [score("correctness", 1, "t1"), score("correctness", 0, "t2", "o2"), score("correctness", 1, "t2")]
    rows = imported([*scores, score("toxicity", 0, "t1")], observations)
    assert [row.outcomes["m"].correct for row in rows] == [True, False, None]
    first = rows[0].outcomes["m"]
    assert (first.answer, first.input_tokens, first.cached_tokens, first.cost) == ('{"answer": 3}', 10, 4, 0.25)


def test_a_score_is_a_grade_only_where_its_meaning_is_plain(imported):
    observations = [generation(1, "t1"), generation(2, "t2")]

    def grades(name, values, **options):
        scores = [score(name, value, f"t{n}") for n, value in enumerate(values, 1)]
        return [row.outcomes["m"].correct for row in imported(observations, scores, **options)]

    assert grades("toxicity", [1, 0]) == [None, None] and "--score" in imported.notes[0]
    assert grades("stars", [1, 5]) == [None, None] and "--pass-mark" in imported.notes[0]
    assert grades("stars", [1, 5], pass_mark=4) == [False, True]
    with pytest.raises(InputError, match="did you mean 'stars'"):
        grades("stars", [1, 5], score="star")


def test_feedback_on_a_langsmith_root_and_an_evaluation_event_grade_their_call(imported):
    root = {"id": "r", "trace_id": "r", "run_type": "chain", "feedback_stats": {"correct": {"n": 1, "avg": 0.0}}}
    run = {"id": "c", "trace_id": "r", "run_type": "llm", "inputs": {"messages": chat("q")}, "outputs": reply("a")}
    assert imported([root, run], model="m")[0].outcomes["m"].correct is False
    said = [{"role": role, "parts": [{"type": "text", "content": role}]} for role in ("user", "assistant")]
    attributes = {"request.model": "m", "input.messages": said[:1], "output.messages": said[1:]}
    attributes["system_instructions"] = [{"type": "text", "content": "Be brief."}]
    event = {"attributes": {"gen_ai.evaluation.name": "accuracy", "gen_ai.evaluation.score.value": 1}}
    [row] = imported(
        [{"name": "chat", "attributes": {f"gen_ai.{k}": v for k, v in attributes.items()}, "events": [event]}]
    )
    assert (row.query[0]["content"], row.outcomes["m"].answer, row.outcomes["m"].correct) == (
        "Be brief.",
        "assistant",
        True,
    )


def test_anthropic_and_responses_bodies_give_the_same_prompt(imported):
    schema = {"type": "object"}
    anthropic = {
        "system": "Be brief.",
        "tools": [{"name": "f", "input_schema": schema}],
        "messages": [
            *chat("q"),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "7"}]},
        ],
    }
    responses = {
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "f", "parameters": schema}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "q"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"x": 1}'},
            {"type": "function_call_output", "call_id": "1", "output": "7"},
        ],
    }
    blocks = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}]
    usage = {"input_tokens": 5, "cache_read_input_tokens": 20, "output_tokens": 2}
    first = {"role": "assistant", "content": blocks, "stop_reason": "max_tokens", "usage": usage}
    second = {
        "output": [{"type": "reasoning"}, {"role": "assistant", "content": [{"type": "output_text", "text": "b"}]}]
    }
    pairs = (("claude", anthropic, first), ("gpt", responses, second))
    [row] = imported(
        [{"spend": 0, "model": m, "proxy_server_request": sent, "response": got} for m, sent, got in pairs]
    )
    assert [message["role"] for message in row.query] == ["system", "user", "assistant", "tool"]
    claude = row.outcomes["claude"]
    assert (claude.answer, claude.input_tokens, claude.finish_reason, claude.cost) == ("a", 25, "length", None)
    assert row.outcomes["gpt"].answer == "b"


def scored(text, tokens, **message):
    entries = [{"token": token, "logprob": logprob} for token, logprob in tokens]
    return {
        "choices": [{"message": {"role": "assistant", "content": text, **message}, "logprobs": {"content": entries}}]
    }


THOUGHT = [("<think>", -0.05), ("hm", -0.05), ("</think>", -0.05), ("Paris", -3.0)]
SAID = {"type": "output_text", "text": "Paris", "logprobs": [{"token": "Paris", "logprob": -3.0}]}


@pytest.mark.parametrize(
    "response, mean",
    [
        (scored("Paris", [("Par", -1.0), ("is", -2.0)]), -1.5),
        (scored("<think>hm</think>Paris", THOUGHT), -3.0),
        (scored("Paris", THOUGHT, reasoning_content="hm"), -3.0),
        (scored("Paris", THOUGHT) | {"usage": {"input_tokens": 9, "output_tokens": 4, "reasoning_tokens": 3}}, -3.0),
        (scored("Paris", [("Paris", 17.5)]), None),  # raw logits
        (scored("", [("f", -1.0)], tool_calls=[{"function": {"name": "f", "arguments": "{}"}}]), None),
        ({"output": [{"role": "assistant", "content": [SAID]}]}, -3.0),
    ],
)
def test_a_logged_mean_logprob_is_the_one_that_serving_would_read(imported, response, mean):
    [row] = imported([call("q", "", response=response, model_parameters={"tools": [{"name": "f"}]})])
    assert row.outcomes["m"].mean_logprob == mean


def test_logged_tokens_and_costs_are_counted_as_live_ones_are(imported):
    apart = {"prompt_tokens": 40, "completion_tokens": 10, "total_tokens": 950, "cost_in_usd_ticks": 137_700_000}
    cached = {"prompt_tokens": 40, "completion_tokens": 10, "prompt_cache_hit_tokens": 32}
    columns = {"prompt_tokens": 40, "completion_tokens": 10, "response_cost": 0}
    log = [call("q", "", m, response=reply("a") | {"usage": u}, **columns) for m, u in (("x", apart), ("d", cached))]
    [row] = imported(log)
    thinker = row.outcomes["x"]
    assert (thinker.output_tokens, thinker.reasoning_tokens, thinker.cost) == (910, 900, 0.01377)
    assert row.outcomes["d"].cached_tokens == 32


def test_a_logged_reply_that_was_cut_or_broken_off_is_known_in_any_wording(imported):
    cut = {"output": [{"role": "assistant", "content": [SAID]}], "incomplete_details": {"reason": "max_output_tokens"}}
    replies = {"a": cut, "b": reply("Par", finish_reason="MAX_TOKENS"), "c": reply("Par", finish_reason="abort")}
    [row] = imported([call("q", "", model, response=response) for model, response in replies.items()])
    assert {model: one.finish_reason for model, one in row.outcomes.items()} == {"a": "length", "b": "length"}
    assert imported.summary["skipped"] == {"failed calls": 1}


def test_repeats_stay_and_copies_go(imported):
    log = [call("q", "1", id="x"), call("q", "2", id="y"), call("q", "3", "other", id="x")]
    assert answers(imported(log, log)) == [("q", {"m": "1", "other": "3"}), ("q", {"m": "2", "other": "3"})]


def test_a_folder_gives_its_rotated_logs_and_not_its_hidden_copies(imported, tmp_path):
    (tmp_path / "logs/.ipynb_checkpoints").mkdir(parents=True)
    names = ["a.jsonl", "a.jsonl.1", "a.log-20270514", "a.log.2027-05-15"]
    for name in (*names, ".ipynb_checkpoints/a-checkpoint.jsonl", ".a.jsonl"):
        (tmp_path / "logs" / name).write_text(json.dumps({"question": name}))
    assert sorted(row.query for row in imported(tmp_path / "logs")) == names


def test_gold_answers_join_a_logged_question_under_its_system_prompt(imported, tmp_path):
    (tmp_path / "golds.csv").write_text(f"Question,Answer\n{DRACULA},Stoker\nNever asked?,No\n")
    rows = {asked(row): row for row in imported(tmp_path / "golds.csv", WRITTEN / "otlp.jsonl")}
    assert (rows[DRACULA].answers, len(rows[DRACULA].outcomes), rows[PORTUGAL].answers) == (("Stoker",), 2, ())
    assert imported.summary["rows"] == 3 and rows["Never asked?"].outcomes == {}


def test_a_fine_tuning_file_gives_its_reply(imported):
    log = [{"messages": [*chat("q"), {"role": "assistant", "content": "a"}]}]
    assert [(row.query, row.answers) for row in imported(log)] == [("q", ("a",))]
    assert answers(rows := imported(log, model="m")) == [("q", {"m": "a"})] and rows[0].answers == ()


def test_log_probabilities_are_kept_as_their_mean(imported):
    logprobs = {"content": [{"token": "a", "logprob": -1.0}, {"token": "b", "logprob": -0.5}]}
    [row] = imported([call("q", "ab") | {"response": reply("ab", logprobs=logprobs)}])
    assert row.outcomes["m"].mean_logprob == -0.75


def test_a_larger_limit_keeps_the_smaller_ones_rows(imported):
    log = [call(f"q{n}", "a") for n in range(50)]
    few, more = ([row.query for row in imported(log, limit=limit)] for limit in (5, 20))
    assert few == more[:5] != [f"q{n}" for n in range(5)] and imported.notes[0].startswith("took 20 of 50 rows")


@pytest.mark.parametrize(
    "content", ["GET /index.html 200\nGET /a 404\n", '{"level": "info", "msg": "up"}\n', "a,b\n1,2\n", b"\x89PNG\0", ""]
)
def test_an_unknown_file_is_told_what_is_read(imported, content):
    with pytest.raises(InputError, match="These are read: decision logs, LiteLLM .* Inspect"):
        imported(content)


def test_damage_is_counted_or_named(imported):
    imported([call("q", "a"), call("q", "a") | {"messages": [{"role": "robot", "content": "x"}]}, {"other": 1}, 7])
    assert sorted(imported.summary["skipped"].values()) == [1, 2]
    log = "".join(json.dumps(call(f"q{n}", "a")) + "\n" for n in range(500))
    with pytest.raises(InputError, match="cut short"):
        imported(gzip.compress(log.encode())[:-50])
    with pytest.raises(InputError, match="not valid JSON"):
        imported("[" + log.replace("\n", ",")[:-30])


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch, form):
    monkeypatch.setattr(lines, "MAX_RECORD", 200_000)
    monkeypatch.setattr(files, "CHUNK", 50_000)
    calls = (json.dumps(call(f"{n} {'x' * 20_000}", "a")) for n in range(400))
    (tmp_path / "log").write_text(form.format(("\n" if form == "{}" else ",").join(calls)))
    steps = []
    tracemalloc.start()
    try:
        summary = import_logs(tmp_path / "log", out=tmp_path / "rows", on_progress=lambda *step: steps.append(step))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert summary["rows"] == 400 and peak < 2_000_000
    assert len(steps) > 2 and steps == sorted(steps) and steps[-1][0] == steps[-1][1]


def test_record_reads_a_log_as_its_rows():
    assert rows_in(WRITTEN / "litellm.jsonl", lambda note: None)[0].outcomes["gpt-4o"].output_tokens == 7


def test_a_question_file_with_a_logs_field_names_is_no_log(tmp_path):
    (tmp_path / "q.jsonl").write_text('{"prompt": "Who?", "type": "trivia", "trace_id": "t", "answer": "Me"}')
    assert [(row.query, row.answers) for row in rows_in(tmp_path / "q.jsonl", print)] == [("Who?", ("Me",))]


def test_the_command(tmp_path):
    done = kenroute("import", WRITTEN / "litellm.jsonl", WRITTEN / "inspect", "--out", tmp_path / "rows.jsonl")
    assert done.code == 0 and "6 rows, 2 with a gold answer" in done.out and "left out failed calls: 3" in done.err
    assert kenroute("import", tmp_path / "rows.jsonl", "--out", tmp_path / "rows.jsonl").code == 2


def test_a_log_in_the_folder_is_not_replaced(tmp_path):
    for name in ("a.jsonl", "traffic.jsonl"):
        (tmp_path / name).write_text(json.dumps(call(name, "a")))
    with pytest.raises(InputError, match="would be replaced"):
        import_logs(tmp_path, out=tmp_path / "traffic.jsonl")
    assert [import_logs(tmp_path, out=tmp_path / "rows.jsonl")["rows"] for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("name", ["q.jsonl", "q.jsonl.gz", "q.json", "q.json.gz"])
@pytest.mark.parametrize("padding", [0, 400_000])
def test_a_question_file_imports_as_it_reads(imported, tmp_path, name, padding):
    rows = [f'{{"question": "q{n}", "answer": 1.10, "note": "{" ".join(map(str, range(padding)))}"}}' for n in (1, 2)]
    data = ("\n\n".join(rows) if ".jsonl" in name else '{"data": [' + ",".join(rows) + "]}").encode()
    (tmp_path / name).write_bytes(gzip.compress(data, 1) if name.endswith(".gz") else data)
    for found in (imported(tmp_path / name), read_rows(tmp_path / name)):
        assert [(row.id, row.query, row.answers) for row in found] == [("1", "q1", ("1.10",)), ("2", "q2", ("1.10",))]


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused(imported):
    with pytest.raises(InputError, match="unpack it first"):
        imported(gzip.compress(b"{}\n" + b"\n" * 10_000_000))


def test_a_row_with_gold_answers_of_its_own_borrows_none(imported):
    asked = {"question": "When does it close?"}
    rows = [asked | {"answer": "noon"}, asked | {"answer": "two"}, asked | {"answer": "six", "documents": ["At six."]}]
    assert [row.answers for row in imported(rows)] == [("noon",), ("two",), ("six",)]
