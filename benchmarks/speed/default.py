"""The default policy beside bare llama.cpp on the same model at Q4_K_M, interleaved. Run it on an idle machine.

python -m benchmarks.speed.default SmolLM3-Q4_K_M.gguf [--on-gguf] [--only tokens|turns|documents|start]

The peer gets the same prompt, as tokens, and keeps its own cache. It gates and checks nothing.
With --on-gguf, kenroute runs on that file too.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import psutil
from llama_cpp import Llama

from benchmarks.support.timing import TOPICS, Clock
from kenroute import ChatRouter, Result
from kenroute.messages.queries import parse_query
from kenroute.policies.prompts import answer_messages

ROOT = Path(__file__).parents[2]
HANDBOOK = ROOT / "examples" / "handbook"
FACTS = [
    "Who painted The Night Watch?",
    "Which planet is known as the Red Planet?",
    "Who wrote the novel Middlemarch?",
    "What is the chemical symbol for sodium?",
    "In which year did the Berlin Wall fall?",
]
FROM_DOCUMENTS = [
    "How many days of annual leave do full-time employees get?",
    "What is the guest Wi-Fi network named?",
    "How soon must I hand in an expense claim?",
]
# Prints the seconds to the first text, and then the peak of resident memory in GB, mapped files included.
START = """
import resource, sys, time
start = time.perf_counter()
from kenroute import Router
next(iter(Router(docs=sys.argv[2:] or None).stream(sys.argv[1])))
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
"""


class Pair:
    def __init__(self, llm: ChatRouter, peer: Llama) -> None:
        self.llm, self.peer, self.clock = llm, peer, Clock()

    def ask(self, name: str, turns: list, tokens: int, per_token: bool = False) -> tuple[Result, str]:
        """Each side's reply to the same conversation. In `turns`, a pair holds each side's own earlier reply."""
        ours, theirs = ([(role, text if role == "user" else text[side]) for role, text in turns] for side in (0, 1))
        router = self.llm.router
        result = self.clock.time(name, router.ask, ours, max_tokens=tokens)
        messages = answer_messages(
            router.policy.generation, parse_query(theirs), result.sources * (result.route == "grounded")
        )
        ids = list(router._bench.local().chat.encode(messages))
        reply = self.clock.time(f"{name}, peer", self.peer.create_completion, ids, max_tokens=tokens, temperature=0)
        if per_token:
            self.clock.seconds[name][-1] /= result.usage.output_tokens
            ended = reply["choices"][0]["finish_reason"] == "stop"  # we count the token that ends an answer
            self.clock.seconds[f"{name}, peer"][-1] /= reply["usage"]["completion_tokens"] + ended
        return result, reply["choices"][0]["text"]

    def report(self, name: str) -> None:
        self.clock.ratio(name, name, f"{name}, peer")


def tokens(pair: Pair) -> None:
    for question in FACTS:
        assert pair.ask("a token of a fact", [("user", question)], 64, per_token=True)[0].verified
    for topic in TOPICS.split()[:3]:
        pair.ask("a token of an essay", [("user", f"Write an essay about {topic}.")], 128, per_token=True)
    pair.report("a token of a fact")
    pair.report("a token of an essay")


def turns(pair: Pair) -> None:
    for page in ("server", "tuning", "operations"):
        first = ("user", f"{(ROOT / 'docs' / f'{page}.md').read_text()[:2000]}\n\nSummarise this in one sentence.")
        result, reply = pair.ask("a long first turn", [first], 32)
        earlier = ("assistant", (result.answer, reply))
        pair.ask("a second turn", [first, earlier, ("user", "Now write a slogan for it.")], 8)
    pair.report("a long first turn")
    pair.report("a second turn")


def documents(pair: Pair) -> None:
    for question in FROM_DOCUMENTS:
        assert pair.ask("a cited answer", [("user", question)], 64)[0].citations
    pair.report("a cited answer")


def start() -> None:
    for name, arguments in (("a fact", FACTS[:1]), ("documents", [FROM_DOCUMENTS[0], HANDBOOK])):
        runs = [subprocess.check_output([sys.executable, "-c", START, *arguments], text=True) for _ in range(3)]
        seconds, memory = zip(*(map(float, run.split()) for run in runs), strict=True)
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(f"a warm start, {name}: {statistics.median(seconds):.1f} s ({spread}), {max(memory):.1f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--on-gguf", action="store_true")
    parser.add_argument("--only", action="append", choices=["tokens", "turns", "documents", "start"])
    given = parser.parse_args()
    wanted, threads = given.only or ["tokens", "turns", "documents", "start"], psutil.cpu_count(logical=False)
    if "start" in wanted:
        start()
    for part in (tokens, turns, documents):
        if part.__name__ in wanted:
            peer = Llama(str(given.file), n_ctx=4096, n_threads=threads, n_threads_batch=threads, verbose=False)
            llm = ChatRouter(local=given.file if given.on_gguf else None, docs=HANDBOOK if part is documents else None)
            pair = Pair(llm, peer)
            pair.ask("warming", [("user", "How long must a password be?")], 24)
            part(pair)


if __name__ == "__main__":
    main()
