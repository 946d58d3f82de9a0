"""A stand-in for the hosted models of a pool."""

import threading

from benchmarks.support.upstream import Fail, Say


class Replay:
    """A step for `Upstream`: gives each model's logged answer, and keeps the bill as a provider would."""

    def __init__(self, rows: list[dict], prices: dict) -> None:
        self._outcomes, self._prices = {row["question"].strip(): row["outcomes"] for row in rows}, prices
        self._lock = threading.Lock()
        self.bill, self.down = 0.0, set[str]()

    def cost(self, model: str, logged: dict) -> float:
        return (
            sum(logged[f"{side}_tokens"] * self._prices[model][f"{side}_per_million"] for side in ("input", "output"))
            / 1e6
        )

    def __call__(self, request) -> Say | Fail:
        if (model := request.body["model"]) in self.down:
            return Fail(503, headers={"retry-after": "0"})
        logged = self._outcomes[request.question.strip()][model]
        with self._lock:
            self.bill += self.cost(model, logged)
        usage = logged["input_tokens"], logged["output_tokens"]
        return Say(logged.get("answer", "(not logged)"), logged.get("mean_logprob"), usage=usage)
