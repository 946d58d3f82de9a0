"""Meets the route loop's needs from real models and retrievers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from kenroute.cascades.budget import Budget
from kenroute.cascades.costs import Account, price, priced, unpriced
from kenroute.cascades.needs import Draft, Reading
from kenroute.errors import KenrouteError, SignalError, Unsupported
from kenroute.measures.answers import passages_for, prompt_for, refusal
from kenroute.measures.case import Answered, Case, Measured, Spend
from kenroute.measures.dispatch import measure
from kenroute.measures.local.capture import capture_for
from kenroute.measures.workbench import Workbench
from kenroute.models.backend import Generation, Prompt
from kenroute.policies.prompts import answer_messages
from kenroute.policies.schema import Route
from kenroute.records import Passage, Usage
from kenroute.signals.evidence import Retrieved
from kenroute.signals.registry import raw_signal
from kenroute.signals.signal import Key, Value

_PASSAGE_TOKENS = 256  # the most that the default embedder's chunks hold


class LiveSupplier:
    """`captured` names, by route, the signals to capture while that route decodes."""

    def __init__(self, bench: Workbench, captured: Mapping[str, Sequence[Key]], budget: Budget | None = None) -> None:
        self.bench, self._captured, self._budget = bench, captured, budget or Budget()
        self._accounts: WeakKeyDictionary[Case, Account] = WeakKeyDictionary()

    def admit(self, route: str, rows: Sequence[Case]) -> list[Unsupported | None]:
        return [refusal(self.bench, self.bench.policy.route(route), case) for case in rows]

    def read(self, keys: Sequence[Key], rows: Sequence[Case]) -> list[dict[Key, Reading]]:
        accounts = [self._account(case) for case in rows]
        measure(self.bench, [(raw_signal(key.name).needs, key.scope) for key in keys], rows)
        found = [{key: self._reading(key, case) for key in keys} for case in rows]
        for account, readings in zip(accounts, found, strict=True):
            account.pay({unit: cost for reading in readings.values() for unit, cost in reading.work.items()})
        return found

    def answer(self, route: str, rows: Sequence[Case]) -> list[Draft]:
        spec = self.bench.policy.route(route)
        orders = [_Order(self, spec, *pair) for pair in zip(rows, passages_for(self.bench, spec, rows), strict=True)]
        prompts = [order.prompt for order in orders if isinstance(order.prompt, Prompt)]
        answers = iter(self.bench.backend(spec.model).generate(prompts) if prompts else ())
        return [o.draft(next(answers) if isinstance(o.prompt, Prompt) else o.prompt) for o in orders]

    def restore(self, route: str, case: Case, draft: Draft) -> None:
        """Put a recorded answer back, so that more signals can be read from it."""
        prompt = prompt_for(self.bench, self.bench.policy.route(route), case, draft.sources)
        generation = Generation(draft.text, draft.finish_reason, draft.usage, draft.tool_calls, tokens=draft.tokens)
        case.answered[route] = Answered(prompt, draft.sources, generation)

    def estimate(self, route: str, case: Case) -> float:
        """A generous guess at an answer's cost: three characters a token, full passages, and the longest answer."""
        spec = self.bench.policy.route(route)
        prompt = prompt_for(self.bench, spec, case)
        tokens = sum(len(message.text) // 3 + 5 for message in prompt.messages)
        if spec.retriever:
            tokens += self.bench.policy.retrievers[spec.retriever].top_k * _PASSAGE_TOKENS
        return self.price(spec.model, Usage(tokens, prompt.settings.max_tokens or 0))

    def price(self, model: str, usage: Usage) -> float:
        return price(self.bench.policy, Spend(model, usage), self.bench.count_parameters)

    def _account(self, case: Case) -> Account:
        if case not in self._accounts:
            account = self._accounts[case] = Account(self._budget.open())
            bench = self.bench
            case.reserve = lambda spend: account.hold(price(bench.policy, spend, bench.count_parameters))
        return self._accounts[case]

    def _reading(self, key: Key, case: Case) -> Reading:
        signal = raw_signal(key.name)
        found = case.measured[signal.needs, key.scope]
        value: Value | KenrouteError
        try:
            if isinstance(found.evidence, KenrouteError):
                value = found.evidence
            else:
                raw = signal.compute(found.evidence, self.bench.policy.options(key.name))
                value = np.asarray(raw, dtype=np.float32) if signal.vector else float(raw)
                if not np.isfinite(value).all():
                    value = SignalError("it is not a finite number; if the model overflows, set dtype: float32")
        except KenrouteError as error:
            value = error
        except Exception as error:  # a user's own signal may raise anything
            value = SignalError(f"its function raised {error!r}")
        spent = {unit: (spend,) for unit, spend in found.work.items()}
        return Reading(value, priced(self.bench.policy, spent, self.bench.count_parameters), found.warnings, spent)


@dataclass
class _Meter:
    """What a tier reports while it answers. It does not refer to the case, which would keep the case's cache alive."""

    bench: Workbench
    model: str
    account: Account
    on_text: Callable[[str], None] | None
    billed: float = 0.0  # over a remote tier's attempts
    released: bool = False

    def reserve(self, worst: Usage) -> None:
        self.account.hold(price(self.bench.policy, Spend(self.model, worst), self.bench.count_parameters))

    def settle(self, used: Usage) -> None:
        cost = price(self.bench.policy, Spend(self.model, used), self.bench.count_parameters)
        self.billed += cost
        self.account.settle(cost)

    def release(self, text: str) -> None:
        assert self.on_text
        self.released = True
        self.on_text(text)


class _Order:
    """One case's request to one route's model, from the prompt to the priced draft."""

    def __init__(self, supplier: LiveSupplier, route: Route, case: Case, found: Measured) -> None:
        self._supplier, self._bench, self._route, self._case = supplier, supplier.bench, route, case
        self._account = supplier._account(case)
        self._work, self._warnings = (
            priced(self._bench.policy, {u: (s,) for u, s in found.work.items()}, self._bench.count_parameters),
            found.warnings,
        )
        self._account.pay(self._work)
        self._meter = _Meter(self._bench, route.model, self._account, case.call.on_text)
        self._passages: tuple[Passage, ...] = ()
        self.prompt: Prompt | KenrouteError
        try:
            case.call.check()
            self.prompt = found.evidence if isinstance(found.evidence, KenrouteError) else self._prompt(found)
        except KenrouteError as error:
            self.prompt = error

    def _prompt(self, found: Measured) -> Prompt:
        assert isinstance(found.evidence, Retrieved)
        self._passages, model = found.evidence.passages, self._route.model
        kinds = {raw_signal(key.name).needs for key in self._supplier._captured.get(self._route.name, ())}
        prompt = replace(
            prompt_for(self._bench, self._route, self._case, self._passages),
            capture=capture_for(self._bench.policy, kinds),
            on_text=self._meter.release if self._case.call.on_text and not self._route.verify else None,
            reserve=self._meter.reserve,
            settle=self._meter.settle,
        )
        if not self._bench.policy.models[model].billed:
            prompt.reserve(Usage(len(self._bench.local(model).ids(prompt)), prompt.settings.max_tokens or 0))
        return prompt

    def draft(self, answer: Generation | KenrouteError) -> Draft:
        unit, local = f"answer:{self._route.name}", not self._bench.policy.models[self._route.model].billed
        work = self._work | ({unit: self._meter.billed} if self._meter.billed else {})
        if isinstance(answer, KenrouteError):
            self._account.settle(0.0)
            return Draft(work=work, error=answer, released=self._meter.released)
        assert isinstance(self.prompt, Prompt)
        if local:
            work |= priced(
                self._bench.policy,
                {u: (s,) for u, s in self._local_work(unit, self.prompt, answer).items()},
                self._bench.count_parameters,
            )
            self._account.pay(work)
        self._case.answered[self._route.name] = Answered(self.prompt, self._passages, answer)
        warnings = [*self._warnings, *answer.warnings, *unpriced(self._bench.policy, self._route.model)]
        if answer.finish_reason == "length":
            warnings.append(f"the answer was cut off after {answer.usage.output_tokens} tokens; raise max_tokens")
        if not answer.text.strip() and not answer.tool_calls:
            warnings.append("the answer is empty")
        return Draft(
            text=answer.text,
            finish_reason=answer.finish_reason,
            tool_calls=answer.tool_calls,
            sources=self._passages,
            model=self._bench.backend(self._route.model).name,
            usage=answer.usage,
            tokens=answer.tokens,
            work=work,
            warnings=tuple(warnings),
            released=self._meter.released,
        )

    def _local_work(self, unit: str, prompt: Prompt, answer: Generation) -> dict[str, Spend]:
        policy, model = self._bench.policy, self._route.model
        read, written = answer.usage.input_tokens - answer.cached_tokens, answer.usage.output_tokens
        query = self._case.query
        trunk = answer_messages(policy.generation, replace(query, messages=query.messages[: query.turn + 1]))
        if policy.gate.layout == "shared" and model == policy.gate_model and prompt.messages == trunk:
            return {"prompt": Spend(model, Usage(read, 0)), unit: Spend(model, Usage(0, written))}
        return {unit: Spend(model, Usage(read, written))}
