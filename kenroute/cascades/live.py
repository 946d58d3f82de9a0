"""Meets the route loop's needs from real models and retrievers."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kenroute.capabilities import Capability
from kenroute.cascades.batching import Batch
from kenroute.cascades.costs import price, priced
from kenroute.cascades.drafting import Drafting
from kenroute.cascades.needs import Answer, Consult, Draft, Finish, Need, Read, Reading
from kenroute.cascades.probing import probes_due, send_probes
from kenroute.cascades.spending.account import Account
from kenroute.cascades.spending.budget import Budget
from kenroute.cascades.spending.meter import Meter
from kenroute.cascades.walk import Walk
from kenroute.concurrency import blocking, interruptible
from kenroute.errors import KenrouteError, SignalError, Unsupported
from kenroute.measures.answers import passages_for, prompt_for, refusal
from kenroute.measures.case import Answered, Case, Measured, Spend
from kenroute.measures.dispatch import measure
from kenroute.measures.workbench import Workbench
from kenroute.models.backend import Generation
from kenroute.models.remote.tokens import estimate_input
from kenroute.policies.schema import Route
from kenroute.records import Usage
from kenroute.signals.registry import raw_signal
from kenroute.signals.signal import Key, Value

_PASSAGE_TOKENS = 256  # the most that the default embedder's chunks hold


class LiveSupplier:
    """`captured` names, by route, the signals to capture while that route decodes."""

    def __init__(self, bench: Workbench, captured: Mapping[str, Sequence[Key]], budget: Budget | None = None) -> None:
        self.bench, self._captured, self._budget = bench, captured, budget or Budget()
        self._accounts: WeakKeyDictionary[Case, Account] = WeakKeyDictionary()
        self._latest: dict[Case, Drafting] = {}  # of the cases that are being driven

    async def drive(self, walk: Walk, case: Case, batch: Batch, *, decide_only: bool = False) -> None:
        """Take one case down the routes. Raises only when the call is cancelled or its deadline passes."""
        steps, reply = walk.go(decide_only=decide_only), None
        try:
            async with interruptible(case.call):
                while True:
                    try:
                        need = steps.send(reply)
                    except StopIteration:
                        return
                    reply = await self._meet(need, case, batch)
        finally:
            if drafting := self._latest.pop(case, None):
                await drafting.abandon()
                await self._account(case).written()

    async def _meet(self, need: Need, case: Case, batch: Batch) -> Any:
        if isinstance(need, Read):
            if probes_due(self.bench, need.keys, case):
                await send_probes(self.bench, need.keys, case, self._account(case))
            return await batch.together(need, partial(self.read, need.keys), case)
        if isinstance(need, Finish):
            return await self._latest[case].finish(need.keep)
        if isinstance(need, Consult):
            routes = [self.bench.policy.route(name) for name in need.routes]
            return await asyncio.gather(*(self.draft(route, case, batch, held=True) for route in routes))
        route = self.bench.policy.route(need.route)
        if isinstance(need, Answer):
            return await self.draft(route, case, batch)
        if self.bench.policy.gives(route.model, Capability.TOKENS):  # counting them may load the tokenizer
            return await batch.together(need, partial(self.admit, route.name), case)
        return refusal(self.bench, route, case)

    async def draft(self, route: Route, case: Case, batch: Batch, *, held: bool = False) -> Draft:
        """With `held`, no text is streamed, even if the route has no `verify`."""
        if route.retriever or self.bench.policy.in_process(route.model):
            found, share = await batch.together(Answer(route.name), partial(self._prepare, route), case)
        else:
            found, share = passages_for(self.bench, route, [case])[0], 1.0
        drafting = self._latest[case] = self._drafting(route, case, found, share, held)
        return await drafting.draft()

    def _prepare(self, route: Route, cases: Sequence[Case]) -> list[tuple[Measured, float]]:
        """Each case's passages, and its share of the time that the model will take."""
        found = passages_for(self.bench, route, cases)
        if not self.bench.policy.in_process(route.model):
            return [(one, 1.0) for one in found]
        try:
            if not all(isinstance(one.evidence, KenrouteError) for one in found):
                self.bench.backend(route.model).load()  # here, since loading would stall the event loop
        except KenrouteError as error:
            found = [replace(one, evidence=error) for one in found]
        return [(one, 1 / len(cases)) for one in found]

    def _drafting(self, route: Route, case: Case, found: Measured, share: float = 1.0, held: bool = False) -> Drafting:
        captured = self._captured.get(route.name, ())
        return Drafting(self.bench, route, case, found, self._account(case), captured, share, held)

    def admit(self, route: str, rows: Sequence[Case]) -> list[Unsupported | None]:
        return [refusal(self.bench, self.bench.policy.route(route), case) for case in rows]

    def read(self, keys: Sequence[Key], rows: Sequence[Case]) -> list[dict[Key, Reading]]:
        if unprobed := [case for case in rows if probes_due(self.bench, keys, case)]:  # only while recording
            blocking(self._probe(keys, unprobed))
        reserved: list[list[float]] = [[] for _ in rows]
        for case, amounts in zip(rows, reserved, strict=True):
            case.reserve = partial(self._reserve, self._account(case), amounts)
        measure(self.bench, [(raw_signal(key.name).needs, key.scope) for key in keys], rows)
        found = [{key: self._reading(key, case) for key in keys} for case in rows]
        for case, amounts, readings in zip(rows, reserved, found, strict=True):
            work = {unit: cost for reading in readings.values() for unit, cost in reading.work.items()}
            self._account(case).pay(work, amounts)
        return found

    async def _probe(self, keys: Sequence[Key], rows: Sequence[Case]) -> None:
        await asyncio.gather(*(send_probes(self.bench, keys, case, self._account(case)) for case in rows))

    def answer(self, route: str, rows: Sequence[Case]) -> list[Draft]:
        """The blocking form of `draft`, for recording."""
        spec = self.bench.policy.route(route)
        prepared = [found for found, _ in self._prepare(spec, rows)]

        async def one(case: Case, found: Measured) -> Draft:
            drafting = self._drafting(spec, case, found)
            try:
                async with interruptible(case.call):
                    return await drafting.recorded()
            except KenrouteError as error:
                return drafting.failed(error)
            finally:
                await self._account(case).written()

        async def every() -> list[Draft]:
            return await asyncio.gather(*map(one, rows, prepared))

        return blocking(every())

    def restore(self, route: str, case: Case, draft: Draft) -> None:
        """Put a recorded answer back, so that more signals can be read from it."""
        spec = self.bench.policy.route(route)
        meter = Meter(self.bench, spec.model, self._account(case), case.call)  # samples of it are under the caps too
        prompt = meter.attach(prompt_for(self.bench, spec, case, draft.sources))
        generation = Generation(draft.text, draft.finish_reason, draft.usage, draft.tool_calls, tokens=draft.tokens)
        if draft.checked:
            characters, tokens = draft.checked
            usage = Usage(draft.usage.input_tokens, tokens)
            generation = Generation(draft.text[:characters], "stopped", usage, tokens=draft.tokens[:tokens])
        case.answered[route] = Answered(prompt, draft.sources, generation)

    def estimate(self, route: str, case: Case, unlimited: int = 1000) -> float:
        """A generous guess at an answer's cost: full passages, and the longest answer.

        With no limit on its length, the answer counts as `unlimited` tokens.
        """
        spec = self.bench.policy.route(route)
        prompt = prompt_for(self.bench, spec, case)
        tokens = estimate_input(prompt)
        if spec.retriever:
            retriever = self.bench.policy.retrievers[spec.retriever]
            tokens += max(retriever.top_k * _PASSAGE_TOKENS, retriever.read_tokens or 0)
        return self.price(spec.model, Usage(tokens, prompt.settings.max_tokens or unlimited))

    def price(self, model: str, usage: Usage) -> float:
        return price(self.bench.policy, Spend(model, usage), self.bench.count_parameters)

    def _account(self, case: Case) -> Account:
        if case not in self._accounts:
            self._accounts[case] = self._budget.open()
        return self._accounts[case]

    def _reserve(self, account: Account, amounts: list[float], spend: Spend) -> None:
        amount = price(self.bench.policy, spend, self.bench.count_parameters)
        account.reserve(amount)
        amounts.append(amount)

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
