"""Results from promptfoo, lm-eval and Inspect, which bring their own grades."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from kenroute.evaluation.sources.logs.entries import (
    FAILED,
    NO_TOOLS,
    LeftOut,
    LoggedCall,
    Origin,
    Score,
    amount,
    at,
    first,
)
from kenroute.evaluation.sources.logs.messages import outcome_of, prompt_of
from kenroute.evaluation.sources.logs.scores import passed
from kenroute.evaluation.sources.logs.settings import settings_of
from kenroute.evaluation.sources.reading.lines import MAX_RECORD
from kenroute.records import Json, as_text
from kenroute.textfiles import read_text

_PROMPTFOO_ERROR = 2  # the failureReason of a call that gave no answer
_LITERAL = ("equals", "contains", "icontains")  # assertions whose value is a gold answer


def is_promptfoo(record: Json) -> bool:
    return "provider" in record and ("testIdx" in record or {"vars", "success"} <= record.keys())


def promptfoo(record: Json, origin: Origin) -> Iterator[LoggedCall]:
    response, provider = record.get("response") or {}, record["provider"]
    if record.get("failureReason") == _PROMPTFOO_ERROR or response.get("error") or response.get("output") is None:
        raise LeftOut(FAILED)
    counts = response.get("tokenUsage") or record.get("tokenUsage")
    usage = {"input_tokens": at(counts, "prompt"), "output_tokens": at(counts, "completion")}
    usage["reasoning_tokens"] = at(counts, "completionDetails", "reasoning")
    usage["cached_tokens"] = at(counts, "completionDetails", "cacheReadInputTokens")
    if response.get("cached"):
        raise LeftOut("cache hits (run promptfoo with --no-cache)")
    output = response["output"]
    called = isinstance(output, list) and at(output, 0, "function")
    reply = {"role": "assistant", "tool_calls": output} if called else {"role": "assistant", "content": as_text(output)}
    outcome = outcome_of(
        reply | {"finish_reason": response.get("finishReason") or "stop"}, usage, first(record, "cost")
    )
    checks = at(record, "testCase", "assert") or []
    if at(record, "gradingResult", "reason") != "No assertions" and record.get("success") is not None:
        outcome["correct"] = bool(record["success"])
    is_gold = len(checks) == 1 and checks[0].get("type") in _LITERAL and isinstance(checks[0].get("value"), str)
    yield LoggedCall(
        prompt_of(at(record, "prompt", "raw")),
        provider if isinstance(provider, str) else provider["id"],
        outcome,
        settings_of(at(provider, "config")),
        id=record.get("id") or "",
        label=f"test {record['testIdx']}" if "testIdx" in record else "",
        scores={"score": record.get("score"), **(record.get("namedScores") or {})},
        answers=[checks[0]["value"]] if is_gold and not re.search(r"\{\{|^file://", checks[0]["value"]) else [],
    )


def is_lm_eval(record: Json) -> bool:
    return "doc_id" in record and "filtered_resps" in record


def lm_eval(record: Json, origin: Origin) -> Iterator[LoggedCall | Score]:
    """A document has a record for each filter. They share one answer, and the first filter's grade is the default."""
    arguments = at(record, "arguments", "gen_args_0")
    answer = at(record, "resps", 0, 0) or at(record, "filtered_resps", 0)
    if not isinstance(at(arguments, "arg_1"), dict | None) or not isinstance(at(record, "filtered_resps", 0), str):
        raise LeftOut("samples that hold log-likelihoods and no text")
    call = f"{origin.path.resolve()}:{record['doc_id']}"
    scores = {name: record[name] for name in record.get("metrics") or () if name in record}
    for name, value in scores.items():
        yield Score(call, f"{name},{record.get('filter', 'none')}", value)
    task = re.match(r"samples_(.+?)_\d{4}-\d\d-\d\dT", origin.path.name)
    yield LoggedCall(
        prompt_of(at(arguments, "arg_0")),
        _evaluated_model(origin.path.resolve()),
        {"answer": answer} | _grade(scores),
        id=call,
        label=f"{task[1] if task else 'doc'} {record['doc_id']}",
        scores=scores,
        answers=[str(record["target"])] if record.get("target") not in (None, "") else [],
        set=task[1] if task else "",
    )


@lru_cache(maxsize=1)
def _evaluated_model(samples: Path) -> str:
    """The results file beside the samples names it, and so does their folder."""
    for results in sorted(samples.parent.glob("results_*.json")):
        if name := at(read_text(results, MAX_RECORD), "model_name"):
            return name
    return samples.parent.name.replace("__", "/")


def is_inspect(record: Json) -> bool:
    return {"epoch", "input"} <= record.keys()


def inspect(record: Json, origin: Origin) -> Iterator[LoggedCall]:
    output, given = record.get("output") or {}, prompt_of(record["input"])
    if record.get("error") or output.get("error") or not (output.get("choices") or output.get("completion")):
        raise LeftOut(FAILED)
    # `messages` holds what the solvers added to the input, such as a system prompt.
    messages = prompt_of(record["messages"]) if record.get("messages") else []
    turns = sum(one["role"] == "assistant" for one in messages) - sum(one["role"] == "assistant" for one in given)
    is_one_call = turns == 1 and messages[-1]["role"] == "assistant"
    if not is_one_call and any("tool_calls" in one for one in messages):  # the answer rests on tools
        raise LeftOut(NO_TOOLS)
    model, spent = output.get("model") or "", record.get("model_usage") or {}
    own = [usage for name, usage in spent.items() if model.startswith(name.partition("/")[2] or name) or name == model]
    counts = (output.get("usage") if is_one_call else None) or next(iter(own or spent.values()), output.get("usage"))
    read, cached, stored = (
        amount(at(counts, f"input_tokens{part}")) or 0 for part in ("", "_cache_read", "_cache_write")
    )
    usage = {"input_tokens": read + cached + stored, "cached_tokens": cached, "cache_write_tokens": stored}
    usage |= {name: at(counts, name) for name in ("output_tokens", "reasoning_tokens")}
    reply = {"choices": output.get("choices") or [{"text": output["completion"]}]}
    scores = {name: at(score, "value") for name, score in (record.get("scores") or {}).items()}
    golds = record.get("target") or []
    yield LoggedCall(
        messages[:-1] if is_one_call else given,
        model,
        outcome_of(reply, usage, at(counts, "total_cost")) | _grade(scores),
        id=record.get("uuid") or "",
        label=str(record.get("id", "")),
        scores=scores,
        answers=[golds] if isinstance(golds, str) else golds,
    )


def _grade(scores: Json) -> Json:
    """By the task's first metric."""
    grade = passed(next(iter(scores.values()), None))
    return {} if grade is None else {"correct": grade}
