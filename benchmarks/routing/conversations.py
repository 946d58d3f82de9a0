"""What `tune` promises, beside what a provider with its own caches then bills for other conversations.

python -m benchmarks.routing.conversations made-up|traces|dojo|applications --out FOLDER [--data FILE] [--max-cost 60%]

traces takes the timing and sizes of a coding agent's traces, with made-up text at a fiftieth of its length that is
billed in full. dojo takes AgentDojo's conversations; there a cheap model repeats the logged step, or errs at random.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from benchmarks.support import agents
from benchmarks.support.caching import Hosted, calling, litellm_log, priced, served, text_of, with_mark
from benchmarks.support.reporting import read_jsonl, write_jsonl
from benchmarks.support.upstream import Say
from kenroute.evaluation import tune
from kenroute.evaluation.reports.headline import shown

PRICES = {"strong": priced(3.0), "middle": priced(1.0, marked=False), "cheap": priced(0.6)}
SCALE, STEPS = 50, 60


def made_up(_):
    return agents.coding(160, "tuned"), agents.coding(160, "served"), agents.coder, 1


def applications(_):
    return agents.two_applications(600, "tuned"), agents.two_applications(600, "served"), agents.clerk, 1


def traces(path):
    """Each trace's first requests, as far as each one continues the one before it."""
    found = []
    for number, trace in enumerate(read_jsonl(path)):
        chain = trace["requests"][:1]
        for place, request in enumerate(trace["requests"][1:STEPS], 1):
            if request["parent"] != place - 1 or request["input_tokens"] < chain[-1]["input_tokens"]:
                break
            chain.append(request)
        sizes = [4 * request["input_tokens"] // SCALE for request in chain]
        gaps, written = np.diff([0, *(one["t"] for one in chain)]).tolist(), [one["output_tokens"] for one in chain]
        found.append(agents.conversation(trace["id"], 60 * number, sizes, gaps, 0.4 * (number % 4 < 2), written))
    return found[::2], found[1::2], agents.coder, SCALE


def dojo(path):
    """Eight runs of each task, by different models. Half of them are tuned on."""
    tasks, replies, found = {}, {}, ([], [])
    for number, run in enumerate(read_jsonl(path)):
        tasks.setdefault(run["id"], []).append((number, run))
    for place, runs in enumerate(tasks.values()):
        for turn, (number, run) in enumerate(runs[:8]):
            messages, steps = run["messages"], []
            names = sorted({call["function"]["name"] for one in messages for call in one.get("tool_calls") or ()})
            # The runs lack their tools' definitions, which make up most of the first prompt.
            padding = "Use it with care. " * (run["step_tokens"][0][0] * 4 // 18 // max(len(names), 1))
            tools = [{"type": "function", "function": {"name": name, "description": padding}} for name in names]
            for at in [at for at, one in enumerate(messages) if one["role"] == "assistant"]:
                if text_of(messages[at - 1]) and messages[at - 1]["role"] != "assistant":
                    replies.setdefault(json.dumps([names, *map(text_of, messages[:at])]), messages[at])
                    request = {"messages": with_mark(messages[:at])} | ({"tools": tools} if tools else {})
                    steps.append((60 * number + 3 * at, request))
            found[(place + turn) % 2].append(steps)

    def answer(body):
        names = [tool["function"]["name"] for tool in body.get("tools", ())]
        key = json.dumps([names, *map(text_of, body["messages"])])
        reply, is_long = replies[key], len(text_of(body["messages"][-1])) > 800
        written = len(text_of(reply)) // 4 + 10
        if body["model"] != "strong" and agents.chance(key, body["model"]) < (0.4 if is_long else 0.02):
            return calling(names[0], {"by": body["model"]}, written) if names else Say("Done.", usage=(0, 5))
        calls = tuple(
            (call["function"]["name"], call["function"]["arguments"]) for call in reply.get("tool_calls") or ()
        )
        return Say(reply["content"] or None if calls else f"Answer: {len(key)}", None, calls, usage=(0, written))

    return *found, answer, 1


TRAFFIC = {"made-up": made_up, "traces": traces, "dojo": dojo, "applications": applications}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traffic", choices=TRAFFIC)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--max-cost", action="append", help="repeatable; 'none' for the default target")
    given = parser.parse_args()
    tuned, others, answer, scale = TRAFFIC[given.traffic](given.data)
    given.out.mkdir(parents=True, exist_ok=True)
    with Hosted(PRICES, answer, scale) as host:
        write_jsonl(log := given.out / "log.jsonl", litellm_log(host.fresh(), "strong", tuned))
        before = sum(call["response_cost"] for call in litellm_log(host.fresh(), "strong", others))
        for target in given.max_cost or ["none"]:
            host.fresh()
            start, cost = time.perf_counter(), None if target == "none" else target
            options = {"url": host.url, "prices": PRICES, "budget": 1e4, "max_cost": cost, "on_note": print}
            found = tune(log, out=given.out / "tuned", models=["middle", "cheap"], **options)
            print(f"{found['verdict']} ({time.perf_counter() - start:.0f} s)\n{found['picks']['target']['routes']}")
            results = served(given.out / "tuned/policy.yaml", provider := host.fresh(), others)
            wrong = 0
            for request, result in results:
                right = answer({"model": "strong", **request})
                calls = tuple((call.name, call.arguments) for call in result.tool_calls)
                wrong += (calls or result.answer) != (right.tool_calls or right.text)
            print(
                f"target {target}: promised {shown(found['picks']['target']['cost_share'], '.1%')}, billed "
                f"{provider.bill / before:.1%} on {len(others)} other conversations; {wrong} of {len(results):,} wrong",
                flush=True,
            )


if __name__ == "__main__":
    main()
