"""The public rows that the default's profile is fitted on, beside the built-in requests."""

from pathlib import Path

from benchmarks.support.reporting import read_jsonl
from kenroute.default.requests import FACT, Request, as_messages

NATURAL_QUESTIONS = 1200


def trivia(data: Path):
    """Few of them say what a fact is, so that they do not drown the everyday requests."""
    rows = [row for row in read_jsonl(data / "fit.jsonl") if row["set"] == "triviaqa"]
    labels = [FACT if n < 150 else {"time_sensitive": False} if n < 500 else {} for n in range(len(rows))]
    return [Request(as_messages(row["question"]), own, row["answers"]) for row, own in zip(rows, labels, strict=True)]


def natural_questions(data: Path):
    """They are all in lower case, and hard. Half are written out, so that lower case does not come to mean hard."""
    requests = []
    for number, row in enumerate(read_jsonl(data / "nq.jsonl")[:NATURAL_QUESTIONS]):
        question = row["question"].capitalize() + "?" if number % 2 else row["question"]
        requests.append(Request(as_messages(question), {}, row["answers"]))
    return requests


def evergreen(data: Path):
    """Its `dev` rows are kept for reporting. Every eighth question is asked in one of its translations."""
    rows = [row for row in read_jsonl(data / "evergreen.jsonl.gz") if row["set"] != "dev"]
    stable = [row for row in rows if not row["changes"]][:900]
    changing = sorted((row for row in rows if row["changes"]), key=lambda row: row["set"])[:900]  # people's first
    requests = []
    for number, row in enumerate(stable + changing):
        translations = list(row["translations"].values())
        question = row["question"] if number % 8 else translations[number // 8 % len(translations)]
        labels = (FACT if number % 15 == 1 else {}) | {"time_sensitive": row["changes"]}
        requests.append(Request(as_messages(question), labels))
    return requests
