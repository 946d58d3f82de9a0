"""The processor time of `semantic_entropy` at its defaults, plain and steered.

python -m benchmarks.speed.sampling
"""

import argparse
import statistics
import time
from pathlib import Path

from kenroute.cascades.drafting import Drafting
from kenroute.cascades.live import read_together
from kenroute.cascades.ticket import Ticket
from kenroute.concurrency import blocking
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import parse_query
from kenroute.policies.loading import parse_policy
from kenroute.signals.evidence import Samples
from kenroute.signals.signal import Key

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


class Timer:
    def __init__(self, model: str) -> None:
        self._model = model
        self._bench: Workbench | None = None

    def seconds(self, question: str, system: str | None, options: dict) -> float:
        """Of the samples alone, once the question is answered."""
        plain = {
            "models": {"m": {"hf": self._model}},
            "generation": {"system": system, "max_tokens": 64},
            "signals": {"semantic_entropy": options},
            "routes": [{"name": "r", "model": "m"}],
        }
        policy = parse_policy(plain, Path.cwd())
        self._bench = Workbench(policy, self._bench and self._bench.stock)
        case = Ticket(parse_query(question), bench=self._bench)
        blocking(Drafting(case, "r", ()).recorded())
        started = time.process_time()
        read_together([Key("semantic_entropy", "r")], [case])
        seconds, texts = time.process_time() - started, case.measured[Samples, "r"].evidence.texts
        words = sum(len(text.split()) for (text,) in texts)
        print(f"{question} {seconds:.1f} s, {len(texts)} samples, {words} words", flush=True)
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--questions", type=int, default=len(QUESTIONS))
    parser.add_argument("--cases", nargs="+", default=["plain,a few words", "steered,a few words", "plain,free"])
    given = parser.parse_args()
    timer = Timer(given.model)
    timer.seconds("What is 2 + 2?", PROMPTS["a few words"], {"samples": 2, "max_tokens": 2})  # loads the models
    for case in given.cases:
        way, prompt = case.split(",")
        times = [timer.seconds(question, PROMPTS[prompt], WAYS[way]) for question in QUESTIONS[: given.questions]]
        print(f"{case}: {statistics.mean(times):.1f} s a question", flush=True)


if __name__ == "__main__":
    main()
