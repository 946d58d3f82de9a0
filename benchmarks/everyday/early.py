"""`verify_after` beside verifying the whole answer, on long answers to TriviaQA. One generation gives both.

python -m benchmarks.everyday.early bench.jsonl out.jsonl --route fact --limit 100
"""

import argparse
import asyncio
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.everyday import data
from benchmarks.everyday.measure import WINDOW, is_known, keep, served
from benchmarks.support.reporting import difference, figure, resampled
from kenroute.concurrency import blocking
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.measures.answers import prompt_for
from kenroute.measures.case import Case
from kenroute.measures.inside.capture import capture_for
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import parse_query
from kenroute.models.engine.decoding import Decoding
from kenroute.policies.loading import load_policy
from kenroute.policies.schema import GenerationSpec
from kenroute.router.binding import bind_profile
from kenroute.signals.evidence import AnswerLogprobs, AnswerText
from kenroute.signals.registry import raw_signal
from kenroute.signals.signal import Key

LONG = GenerationSpec(
    system="You are a helpful assistant. Answer in one sentence, then explain the background in a long paragraph.",
    max_tokens=112,
)
SHOWN = ("answer_confidence", "min_logprob", "mean_logprob", "glu")


async def generate(bench, profile, name, row, path):
    route, key = bench.policy.route(name), Key("answer_confidence", name)
    inputs, case, found = profile.inputs(key), Case(parse_query(row["messages"])), {}

    def signals(answer):
        text = AnswerText(case.query.question, answer.text, answer.finish_reason, len(answer.tokens), ())
        evidence = {**answer.evidence, AnswerLogprobs: AnswerLogprobs(answer.logprobs), AnswerText: text}
        values = {}
        for one in inputs:
            signal = raw_signal(one.name)
            values[one] = signal.compute(evidence[signal.needs], bench.policy.options(one.name))
        values[key] = profile.predict(key, values)
        return {one.name: float(value) for one, value in values.items() if one.name in SHOWN}

    async def watch(start):
        found["start"] = signals(start)
        return True

    prompt = prompt_for(bench, route.model_copy(update={"generation": LONG}), case)
    capture = capture_for(bench.policy, {raw_signal(one.name).needs for one in inputs})
    prompt = replace(prompt, capture=capture, watch=watch, watch_after=route.verify_after)
    answer = await bench.backend(route.model).answer(prompt)
    found |= {"id": row["id"], "whole": signals(answer), "tokens": len(answer.tokens), "answer": answer.text}
    keep(path, found | {"right": is_known(row, answer.text), "checked": route.verify_after})


def report(results):
    long = [result for result in results if result["tokens"] >= 100]
    right, tokens = (np.array([result[key] for result in long]) for key in ("right", "tokens"))
    rows = np.arange(len(long))
    print(
        f"{len(long)} of {len(results)} answers have 100 tokens or more, mean {tokens.mean():.0f}; {right.sum()} right"
    )
    for name in SHOWN:
        start, whole = (np.array([result[part][name] for result in long]) for part in ("start", "whole"))
        # Each way rejects the lower half of its own scores.
        early, late = long[0]["checked"] * (start < np.median(start)), tokens * (whole < np.median(whole))
        saved = resampled(lambda weights, a=early, b=late: 1 - weights @ a / (weights @ b), rows)
        print(f"{name}: AUROC start {figure(auroc(start, right, rows))}, whole {figure(auroc(whole, right, rows))}")
        print(f"  difference {difference(roc_auc_score, right, start, whole, rows)}; saved {figure(saved, '.0%')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--route", default="fact")
    parser.add_argument("--limit", type=int, default=100)
    options = parser.parse_args()
    bench, done = Workbench(load_policy("default")), served(options.out)
    profile = bind_profile(bench.policy, bench.identity)
    todo = [row for row in data.trivia(options.questions, options.limit) if row["id"] not in done]

    async def some(rows):
        await asyncio.gather(*(generate(bench, profile, options.route, row, options.out) for row in rows))

    # In service, nothing is captured once the start has passed. Here the whole answer is scored too.
    with patch.object(Decoding, "stop_capturing"):
        for start in range(0, len(todo), WINDOW):
            blocking(some(todo[start : start + WINDOW]))
    report(list(served(options.out).values()))


if __name__ == "__main__":
    main()
