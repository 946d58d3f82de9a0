"""The requests and questions that the default policy is fitted and measured on."""

from pathlib import Path

import yaml

from benchmarks.support.reporting import read_jsonl

HERE = Path(__file__).parent


def messages(turns, system=None):
    """A request, or a conversation that ends with one."""
    turns = [turns] if isinstance(turns, str) else turns
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


def everyday(half):
    rows = []
    for kind, requests in yaml.safe_load((HERE / "requests.yaml").read_text()).items():
        for number, request in enumerate(requests, 1):
            if half == ("tuning" if number % 2 else "reporting"):
                turns = messages([*request.get("history", ()), request["ask"]], request.get("system"))
                rows.append({"id": f"{kind}-{number}", "messages": turns, "needs": request["needs"]})
    return rows


def trivia(path, limit):
    rows = read_jsonl(path)
    return [
        {"id": row["id"], "messages": messages(row["question"]), "answers": row["answers"]}
        for row in rows
        if row["set"] == "triviaqa"
    ][:limit]


def written():
    """Everyday questions of fact, and other requests. Every fifth comes with a caller's system prompt."""
    listed = yaml.safe_load((HERE / "fitting.yaml").read_text())

    def dressed(number, turns):
        return messages(turns, None if number % 5 else listed["personas"][number // 5 % len(listed["personas"])])

    facts = [
        {"id": f"fact-{number}", "messages": dressed(number, turns), "answers": answers}
        for number, (turns, *answers) in enumerate(listed["facts"], 1)
    ]
    others = [{"id": f"other-{n}", "messages": dressed(n, turns)} for n, turns in enumerate(listed["others"], 1)]
    return facts, others
