"""A pool of logged answers behind one address, with a judge that knows the truth but does not always tell it."""

import json
import random
import threading

from benchmarks.support.upstream import Say


def scored(prices, model, outcome):
    price = prices[model]
    read, written = outcome["input_tokens"], outcome["output_tokens"]
    return (read * price["input_per_million"] + written * price["output_per_million"]) / 1e6


class JudgedPool:
    """A step for an `Upstream`. On a share `noise` of the pairs, the verdict is A, B or tie at random."""

    def __init__(self, rows, prices, noise=0.3, seed=0):
        self.rows, self.prices = {row["question"].strip(): row for row in rows}, prices
        self.bill, self.judged = 0.0, 0
        self._noise, self._seed, self._lock = noise, seed, threading.Lock()

    def outcome(self, question, model):
        return self.rows[question.strip()]["outcomes"][model]

    def __call__(self, request):
        model, messages = request.body["model"], request.body["messages"]
        if messages[0]["content"].startswith("You compare two answers"):
            case = json.JSONDecoder().raw_decode(request.question)[0]
            outcome = {"answer": self.verdict(case), "output_tokens": 2}
            outcome["input_tokens"] = sum(len(message["content"]) for message in messages) // 4
        else:
            outcome = self.outcome(request.question, model)
        with self._lock:
            self.bill += scored(self.prices, model, outcome)
        return Say(outcome["answer"], None, usage=(outcome["input_tokens"], outcome["output_tokens"]))

    def is_right(self, question, answer):
        outcomes = self.rows[question.strip()]["outcomes"].values()
        return any(one["correct"] for one in outcomes if (one.get("answer") or "").strip() == answer.strip())

    def verdict(self, case):
        self.judged += 1
        dice = random.Random(f"{self._seed}{case}")
        if dice.random() < self._noise:
            return dice.choice(["A", "B", "tie"])
        first, second = (self.is_right(case["conversation"][-1]["content"], case[side]) for side in "AB")
        return "tie" if first == second else "A" if first else "B"
