"""A provider of two models that keeps a bill. The cheap one is right until it is spoilt."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from benchmarks.support.upstream import Say

PRICES = {
    "strong": {"input_per_million": 100, "output_per_million": 200},  # 0.002 a call
    "cheap": {"input_per_million": 5, "output_per_million": 10},
}


class World:
    def __init__(self):
        self.bill, self.is_spoilt, self._lock, self._numbers = 0.0, False, threading.Lock(), count(1000)

    def __call__(self, request):
        model = request.body["model"]
        with self._lock:
            self.bill += 0.002 if model == "strong" else 0.0001
        if request.body["messages"][0]["content"].startswith("You compare two answers"):
            case = json.JSONDecoder().raw_decode(request.question)[0]
            return "A" if case["A"].isdigit() else "B"
        if model == "cheap" and self.is_spoilt:
            return Say("<script>alert(1)</script> seven")
        return request.question.split()[-1]

    def options(self, folder, url, budget=50):
        (folder / "prices.json").write_text(json.dumps(PRICES))
        models = ["--baseline", "strong", "--model", "cheap", "--judge", "strong", "--url", url]
        return [*models, "--prices", folder / "prices.json", "--learn", folder / "state", "--budget", budget]

    def ask(self, client, requests):
        """The replies, from four callers."""

        def one(number):
            return client.post(messages=[{"role": "user", "content": f"Repeat {number}"}]).raise_for_status().json()

        with ThreadPoolExecutor(4) as callers:
            return list(callers.map(one, [next(self._numbers) for _ in range(requests)]))

    def model_of(self, client):
        return self.ask(client, 1)[0]["model"]
