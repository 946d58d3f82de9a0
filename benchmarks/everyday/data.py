"""The requests and questions that the default policy is measured on."""

from pathlib import Path

import yaml

from benchmarks.support.reporting import read_jsonl
from kenroute.default.requests import as_messages

HERE = Path(__file__).parent


def everyday(half):
    rows = []
    for kind, requests in yaml.safe_load((HERE / "requests.yaml").read_text()).items():
        for number, request in enumerate(requests, 1):
            if half == ("tuning" if number % 2 else "reporting"):
                turns = as_messages([*request.get("history", ()), request["ask"]], request.get("system"))
                rows.append({"id": f"{kind}-{number}", "messages": turns, "needs": request["needs"]})
    return rows


def trivia(path, limit):
    rows = read_jsonl(path)
    return [
        {"id": row["id"], "messages": as_messages(row["question"]), "answers": row["answers"]}
        for row in rows
        if row["set"] == "triviaqa"
    ][:limit]


def changing(path):
    """evergreen's `dev` rows, on which nothing is fitted."""
    rows = [row for row in read_jsonl(path) if row["set"] == "dev"]
    return [{"id": row["id"], "messages": as_messages(row["question"]), "changes": row["changes"]} for row in rows]
