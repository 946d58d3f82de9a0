"""Serves a set of requests through a policy into a file, which a second call resumes, and reports on it.

python -m benchmarks.everyday.measure trivia default out.jsonl --questions bench.jsonl
"""

import argparse
import asyncio
import json
from pathlib import Path

import jsonschema
import numpy as np

from benchmarks.everyday import checkable, data, structured
from benchmarks.support.reporting import figure, read_jsonl, share
from kenroute import KenrouteError, Router
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.grading.words import contains
from kenroute.policies.conditions import Condition
from kenroute.policies.loading import load_policy, save_policy
from kenroute.policies.schema import Gate

SIGNALS = ("min_logprob", "mean_logprob", "glu")
WINDOW = 48  # requests at once


def served(path):
    return {row["id"]: row for row in read_jsonl(path)} if path.exists() else {}


def keep(path, result):
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")


async def serve(router, row, path):
    try:
        result = (await router.aask(row["messages"], **row.get("settings", {}))).to_dict()
    except KenrouteError as error:
        result = {"route": None, "answer": "", "verified": None, "error": str(error)}
    keep(path, {"id": row["id"], **result})


async def serve_all(router, rows, path):
    done, window = served(path), asyncio.Semaphore(WINDOW)

    async def one(row):
        async with window:
            await serve(router, row, path)

    await asyncio.gather(*(one(row) for row in rows if row["id"] not in done))


def observing(route, out):
    """A policy of one of the default's routes, which serves every answer and reports its signals."""
    policy = load_policy("default", needs_profile=False)
    watched = Condition.model_validate({signal: {"at_least": -1000} for signal in SIGNALS})
    alone = policy.route(route).model_copy(update={"when": Condition(), "verified_if": watched})
    save_policy(policy.changed(routes=(alone,), gate=Gate(), caveat=None), path := out.with_suffix(".yaml"))
    return path


def is_known(row, result):
    return contains(" ".join(result["answer"].removesuffix(result.get("caveat", "")).split()[:40]), row["answers"])


def report_trivia(pairs):
    answered = np.array([result["route"] is not None for _, result in pairs])
    right = answered & [is_known(row, result) for row, result in pairs]
    verified = np.array([result["verified"] is True for _, result in pairs])
    print(f"right {share(right)}\nwrong {share(answered & ~right)}\nverified {share(verified)}")
    print(f"right among verified {share(right[verified])}")


def report_changing(pairs):
    changes = np.array([row["changes"] for row, _ in pairs])
    verified = np.array([result["verified"] is True for _, result in pairs])
    chances = np.array([result["signals"].get("time_sensitive", 0.0) for _, result in pairs])
    level = load_policy("default").route("fact").verified_if.bounds["time_sensitive"].below
    print(f"changing: verified {share(verified[changes])}, taken for changing {share(chances[changes] >= level)}")
    print(f"stable: verified {share(verified[~changes])}, taken for changing {share(chances[~changes] >= level)}")


def report_signals(name, results, right):
    print(f"{name}: right {share(right)}")
    rows = np.flatnonzero([SIGNALS[0] in result["signals"] for result in results])  # a tool call reports none here
    for signal in SIGNALS if len(rows) else ():
        scores = np.array([results[row]["signals"][signal] for row in rows])
        print(f"  {signal} AUROC {figure(auroc(scores, right[rows], rows))}")


def report_structured(pairs):
    taken = [(row, result) for row, result in pairs if result["route"]]
    replies = [(row, reply) for row, result in taken if (reply := structured.reply_of(row, result)) is not None]
    fit = [jsonschema.Draft202012Validator(row["schema"]).is_valid(reply) for row, reply in replies]
    print(f"served {len(taken)} of {len(pairs)}; as JSON or the expected call {len(replies)}; of those, fit {sum(fit)}")
    report_signals("served", [result for _, result in taken], np.array([structured.is_right(*p) for p in taken]))


def report_checkable(pairs):
    for kind in ("arithmetic", "code", "writing"):
        if some := [(row, result) for row, result in pairs if row["id"].startswith(kind)]:
            right = np.array([checkable.is_right(row, result["answer"]) for row, result in some])
            report_signals(kind, [result for _, result in some], right)


def show_replies(pairs):
    for row, result in pairs:
        print(f"--- {row['id']} ({result['route']}, verified {result['verified']}) needs: {row['needs']}")
        print(f"> {row['messages'][-1]['content']}\n{result['answer']}", *result.get("warnings", ()), sep="\n! ")


SETS = {
    "tuning": (lambda _: data.everyday("tuning"), show_replies),
    "reporting": (lambda _: data.everyday("reporting"), show_replies),
    "trivia": (lambda options: data.trivia(options.questions, options.limit), report_trivia),
    "changing": (lambda options: data.changing(options.questions), report_changing),
    "structured-tuning": (lambda _: structured.requests(seed=0), report_structured),
    "structured": (lambda _: structured.requests(seed=1), report_structured),
    "checkable": (lambda _: checkable.requests(), report_checkable),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("policy")
    parser.add_argument("out", type=Path)
    parser.add_argument("--questions", type=Path, help="for trivia and changing")
    parser.add_argument("--local", help="another local model for the default")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--signals", action="store_true", help="POLICY is one of the default's routes, watched alone")
    options = parser.parse_args()
    rows_of, report = SETS[options.set]
    rows = rows_of(options)[: options.limit]
    policy = observing(options.policy, options.out) if options.signals else options.policy
    with Router(policy, local=options.local) as router:
        asyncio.run(serve_all(router, rows, options.out))
    results = served(options.out)
    report([(row, results[row["id"]]) for row in rows])


if __name__ == "__main__":
    main()
