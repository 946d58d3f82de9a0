"""The time of `semantic_entropy` at its defaults, plain and steered, beside that of another checkout.

    python -m benchmarks.speed.sampling --against ../earlier-checkout

Each checkout runs in a process of its own, and they take turns, question by question. The time is the processor's.
They draw different samples, so one question says little: read the ratio of the totals, which ends each case.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

QUESTIONS = [
    "Who painted The Night Watch?",
    "Which river flows through Budapest?",
    "In which year did Chopin die?",
    "What is the capital of Australia?",
    "Which element has the symbol W?",
    "Who wrote the novel Middlemarch?",
    "How many strings does a cello have?",
    "Which planet has the moon Titan?",
    "In which country is Lake Balaton?",
    "Who discovered penicillin?",
]
PROMPTS = {"a few words": "Give only the answer, in a few words.", "free": None}
WAYS = {"plain": {"steering": {"strength": 0}}, "steered": {}}


def serve(model: str) -> None:
    """Read cases from standard input, and time each. This runs under either checkout."""
    from kenroute.cascades.live import LiveSupplier
    from kenroute.measures.case import Case
    from kenroute.measures.workbench import Workbench
    from kenroute.messages.queries import parse_query
    from kenroute.policies.loading import parse_policy
    from kenroute.signals.evidence import Samples
    from kenroute.signals.signal import Key

    bench = None
    for question, system, options in map(json.loads, sys.stdin):
        plain = {
            "models": {"m": {"hf": model}},
            "generation": {"system": system, "max_tokens": 64},
            "signals": {"semantic_entropy": options},
            "routes": [{"name": "r", "model": "m"}],
        }
        policy = parse_policy(plain, Path.cwd())
        bench = bench.under(policy) if bench else Workbench(policy)
        supplier, case = LiveSupplier(bench, {}), Case(parse_query(question))
        supplier.answer("r", [case])
        started = time.process_time()
        supplier.read([Key("semantic_entropy", "r")], [case])
        seconds, texts = time.process_time() - started, case.measured[Samples, "r"].evidence.texts
        print(json.dumps([seconds, len(texts), sum(len(text.split()) for (text,) in texts)]), flush=True)


def totals(seconds: np.ndarray) -> str:
    """`seconds` is [questions, checkouts], with this checkout last."""
    from benchmarks.support.reporting import figure, resampled  # which the other checkout may lack

    def speed_up(weights: np.ndarray) -> float:
        return (weights @ seconds[:, 0]) / (weights @ seconds[:, -1])

    means = "; ".join(f"{mean:.1f} s" for mean in seconds.mean(axis=0))
    return f"{means} a question; speed-up {figure(resampled(speed_up, np.arange(len(seconds))), '.1f')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, help="the folder of the other checkout")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--questions", type=int, default=len(QUESTIONS))
    parser.add_argument("--cases", nargs="+", default=["plain,a few words", "steered,a few words", "plain,free"])
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        return serve(given.model)

    command = [sys.executable, __file__, "--serve", "--model", given.model]
    folders = filter(None, [given.against, Path(__file__).parents[2]])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(one)}, **pipes) for one in folders]

    def timed(*case: object) -> list[list[float]]:
        found = []
        for worker in workers:
            print(json.dumps(case), file=worker.stdin, flush=True)
            found.append(json.loads(worker.stdout.readline()))
        return found

    timed("What is 2 + 2?", PROMPTS["a few words"], {"samples": 2, "max_tokens": 2})  # loads the models
    for case in given.cases:
        way, prompt = case.split(",")
        times = []
        for question in QUESTIONS[: given.questions]:
            found = timed(question, PROMPTS[prompt], WAYS[way])
            times.append([seconds for seconds, _, _ in found])
            shown = "; ".join(f"{seconds:.1f} s, {count} samples, {words} words" for seconds, count, words in found)
            print(f"{question} {shown}", flush=True)
        print(f"{case}: {totals(np.array(times))}", flush=True)
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    main()
