"""The tuned engine beside plain transformers, as medians of interleaved runs. Run it on an idle machine.

python -m benchmarks.speed.engine QUESTIONS.jsonl
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.support.timing import GLU, Clock, warmed
from kenroute import Router
from kenroute.evaluation.sources.questions.rows import read_rows
from kenroute.measures.inside.capture import capture_for
from kenroute.models.engine.decoding import Trace
from kenroute.models.engine.runner import largest
from kenroute.signals.evidence import AnswerGeometry
from kenroute.signals.methods.glu import GluOptions
from kenroute.signals.methods.glu import glu as glu_of
from kenroute.signals.methods.internal_confidence import AssessmentPrompt, centre_weights

SYSTEM = "Answer the question, then explain your answer in detail."  # so that answers reach the token limit
CONFIDENT = {"internal_confidence": {"at_least": 0}}
GATE = CONFIDENT | {"first_token_entropy": {"at_least": 0}}  # both branches
QUANTIZE = {"float32": None, "int8": "int8"}


def router_for(model: dict, layout: str = "paper", when: dict | None = None, verify: dict | None = None) -> Router:
    route = {"name": "direct", "model": "m", "when": when or {}, "verify": verify or {}}
    policy = {"models": {"m": model}, "gate": {"layout": layout}, "generation": {"system": SYSTEM}, "routes": [route]}
    return warmed(policy)


class Plain:
    """transformers as it comes, in float32."""

    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        self.generate("Is it warm yet?", 2)

    def _inputs(self, system: str, user: str) -> dict:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    @torch.inference_mode()
    def confidence(self, question: str) -> float:
        """As the method's authors compute it: the whole prompt, and every hidden state through the full head."""
        prompt, words = AssessmentPrompt(), self.tokenizer.convert_tokens_to_ids(["Yes", "No"])
        inputs = self._inputs(prompt.system, prompt.user.replace("{query}", question))
        states = self.model(**inputs, output_hidden_states=True).hidden_states
        p = torch.stack([self.model.lm_head(state)[0, -6:, words].softmax(-1)[:, 0] for state in states], dim=1)
        return float(centre_weights(6, -1, 1) @ p.numpy() @ centre_weights(len(states), -1, 1))

    def generate(self, question: str, tokens: int) -> str:
        inputs = self._inputs(SYSTEM, question)
        output = self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return self.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).removeprefix(
            " "
        )


def gate(name: str, questions: Sequence[str], rounds: int) -> None:
    plain, clock, worst = Plain(name), Clock(), 0.0
    routers = {kind: router_for({"hf": name, "quantize": q}, when=CONFIDENT) for kind, q in QUANTIZE.items()}
    for number in range(rounds):
        batch = questions[64 * number : 64 * number + 64]
        some = batch[:8]
        for question in some:
            expected = clock.time("plain", plain.confidence, question)
            found = {k: clock.time(k, r.decide, question).signals["internal_confidence"] for k, r in routers.items()}
            worst = max(worst, abs(found["float32"] - expected))
        clock.seconds["plain, a query"].append(statistics.mean(clock.seconds["plain"][-len(some) :]))
        for kind, router in routers.items():
            clock.time(f"{kind}, a query of 64", router.decide_many, batch, per=len(batch))
    for kind in routers:
        clock.ratio(f"decide, {kind}, speed-up", "plain", kind)
        clock.ratio(f"decide_many, {kind}, speed-up", "plain, a query", f"{kind}, a query of 64")
    print(f"largest difference in internal_confidence, float32: {worst:.1e}")


def answer(name: str, questions: Sequence[str], rounds: int) -> None:
    plain = Plain(name)
    routed, ungated = router_for({"hf": name}, "shared", GATE, GLU), router_for({"hf": name}, "shared")

    def padded(number: int) -> str:
        before = plain.tokenizer.encode(" ".join(questions[100 * (number + 1) :][:100]))
        return f"{plain.tokenizer.decode(before[:1000])}\n\n{questions[number]}"

    for label, queries in (("short", questions[: 2 * rounds]), ("1,000-token", [padded(n) for n in range(rounds)])):
        for tokens in (32, 4):
            clock, equal, lengths = Clock(), 0, []
            for query in queries:
                expected = clock.time("generate", plain.generate, query, tokens)
                result = clock.time("gate and GLU", routed.ask, query, max_tokens=tokens)
                clock.time("neither", ungated.ask, query, max_tokens=tokens)
                equal += result.answer == expected
                lengths.append(result.usage.output_tokens)
            clock.ratio(f"{label} query, {tokens} tokens, time against generate", "gate and GLU", "generate")
            clock.ratio("  against our engine without them", "gate and GLU", "neither")
            print(f"  same text on {equal} of {len(queries)}; answer lengths {lengths}")


def glu(name: str, questions: Sequence[str], rounds: int) -> None:
    routers, clock = [("GLU", router_for({"hf": name}, verify=GLU)), ("none", router_for({"hf": name}))], Clock()
    for question in questions[: 4 * rounds]:
        routers.reverse()
        for kind, router in routers:
            clock.time(kind, router.ask, question, max_tokens=32)
    clock.ratio("32 tokens, time with GLU against without", "GLU", "none")
    share = glu_seconds(routers[0][1], 32) / statistics.median(clock.seconds["GLU"])
    print(f"GLU's own work, timed alone: {share:.2%}")


def glu_seconds(router: Router, steps: int) -> float:
    """Whole calls vary by more than GLU costs, so its own work is also timed apart, at real sizes."""
    bench, clock = router._bench, Clock()
    engine, capture = bench.local().engine, capture_for(bench.policy, [AnswerGeometry])
    logits, layers = (
        torch.randn(engine.lens.vocabulary).numpy(),
        torch.randn(engine.lens.depth + 2, 1, 1, engine.lens.hidden),
    )

    def work() -> float:
        tops = np.array([largest(logits, capture.top_k) for _ in range(steps)])
        states = np.concatenate([torch.stack(list(layers), dim=2)[0].numpy() for _ in range(steps)])
        return glu_of(capture.readers[AnswerGeometry](Trace(engine.lens, tops, states)), GluOptions())

    for _ in range(9):
        clock.time("GLU", work)
    return statistics.median(clock.seconds["GLU"])


def batch(name: str, questions: Sequence[str], rounds: int) -> None:
    """Each round times the whole batch, and eight other questions of the loop, which take minutes all told."""
    plain, router, clock = Plain(name), router_for({"hf": name}, "shared", GATE, GLU), Clock()
    questions, equal = questions[:64], 0
    for number in range(rounds):
        results = clock.time("gate and GLU", router.ask_many, questions, max_tokens=32, per=64)
        share = questions[number::8]
        texts = clock.time("generate", lambda some: [plain.generate(q, 32) for q in some], share, per=len(share))
        equal += sum(text == result.answer for text, result in zip(texts, results[number::8], strict=True))
    clock.ratio("ask_many on 64 with the gate and GLU, speed-up", "generate", "gate and GLU")
    length = statistics.mean(result.usage.output_tokens for result in results)
    print(f"same text on {equal} of {8 * rounds}; mean length {length:.1f}")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (gate, answer, glu, batch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--study", choices=studies, action="append", help="default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for study in arguments.study or studies:
        studies[study](arguments.model, [str(row.query) for row in read_rows(arguments.questions)], arguments.rounds)
