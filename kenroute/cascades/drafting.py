"""One request to one route's model, from the prompt to the priced draft."""

import asyncio
import threading
from collections.abc import Sequence
from dataclasses import replace

from kenroute.cascades.checkpoint import Checkpoint, split_at_checkpoint, twin_name
from kenroute.cascades.contract import abroken, can_break_late
from kenroute.cascades.costs import priced, unpriced
from kenroute.cascades.needs import CUT, Draft, Spent, Work
from kenroute.cascades.spending.account import Account, OverRequestCap
from kenroute.cascades.spending.meter import Meter
from kenroute.errors import BudgetError, KenrouteError
from kenroute.measures.answers import prompt_for
from kenroute.measures.case import Answered, Case, Measured, Spend
from kenroute.measures.inside.capture import capture_for
from kenroute.measures.workbench import Workbench
from kenroute.models.backend import Generation, Prompt
from kenroute.policies.prompts import answer_messages
from kenroute.policies.schema import Route
from kenroute.records import Passage, Usage
from kenroute.signals.evidence import Retrieved
from kenroute.signals.registry import raw_signal
from kenroute.signals.signal import Key


class Outlet:
    """Passes a draft's text to the caller. It does not refer to the case, which would keep the case's cache alive."""

    def __init__(self, case: Case) -> None:
        self._on_text = case.call.on_text
        self._held, self._is_open = "", False
        self._lock = threading.Lock()  # a local model writes from its own thread
        self.released = False

    def write(self, text: str) -> None:
        with self._lock:
            self._held += text
            # Blanks wait for a word, since an empty answer gives way to the next route.
            if self._is_open and self._on_text and (self._held if self.released else self._held.strip()):
                text, self._held, self.released = self._held, "", True
                self._on_text(text)

    def open(self) -> None:
        self._is_open = True
        self.write("")


class Drafting:
    """`found` holds the route's passages, and `captured` names the signals to capture while the model answers.

    `share` is this row's share of the model's time, where the rows of a batch decode together. With `held`,
    other routes answer at the same time, and no text is streamed.
    """

    def __init__(
        self,
        bench: Workbench,
        route: Route,
        case: Case,
        found: Measured,
        account: Account,
        captured: Sequence[Key],
        share: float,
        held: bool = False,
    ) -> None:
        self._bench, self._route, self._case = bench, route, case
        self._found, self._account, self._captured = found, account, captured
        self._share = share
        self._outlet = Outlet(case)
        self._unit = f"answer:{route.name}"
        self._search: Spent = {unit: (spend,) for unit, spend in found.work.items()}
        # A tool call or a JSON reply can only be judged whole.
        settings = case.query.settings
        self._checkpoint = Checkpoint() if route.verify_after and not can_break_late(settings) else None
        is_last = route.name == bench.policy.answering[-1].name
        self._streams = not (held or route.verify) and (is_last or not can_break_late(settings))
        self._meter = Meter(bench, route.model, account, case.call, shares_request=held or bool(self._checkpoint))
        self._rest: asyncio.Task[Draft] | None = None

    async def draft(self) -> Draft:
        """The whole draft, or under `verify_after` its start, which then waits for `finish`."""
        if self._streams:
            self._outlet.open()
        if self._checkpoint is None:
            return await self._whole()
        self._rest = asyncio.create_task(self._whole())
        ends: list[asyncio.Future] = [self._rest, self._checkpoint.reached]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if self._rest.done():
            return self._rest.result()
        start = self._show_start()
        return Draft(start.text, checked=self._checked())

    async def finish(self, keep: bool) -> Draft:
        assert self._checkpoint and self._rest
        if keep:
            self._outlet.open()
        self._checkpoint.keep.set_result(keep)
        return await self._rest

    async def abandon(self) -> None:
        """Stop a draft that is still being written, and let it settle its bill."""
        if self._rest and self._rest.cancel():
            await asyncio.wait([self._rest])
        if self._checkpoint and not self._checkpoint.keep.done():  # a reply that is read on for its bill waits there
            self._checkpoint.keep.set_result(False)

    async def recorded(self) -> Draft:
        """The whole draft, whatever `verify` would say. Under `verify_after`, signals are then read from its start."""
        if self._checkpoint:
            self._checkpoint.keep.set_result(True)
        draft = await self._whole()
        if draft.finish_reason == "length" and self._meter.has_lowered:  # it would stand for the model's whole answer
            problem = "the spend cap left too little for a whole answer; raise it"
            return self.failed(OverRequestCap(problem) if self._meter.took_all_room else BudgetError(problem))
        if self._route.verify_after and not draft.error:
            self._case.answered[twin_name(self._route.name)] = self._case.answered[self._route.name]
        if not draft.checked:
            return draft
        self._show_start()
        spent = split_at_checkpoint(draft.spent, self._route.name, draft.checked[1])
        return replace(draft, spent=spent, work=self._priced(spent))

    def _show_start(self) -> Generation:
        assert self._checkpoint
        start = self._checkpoint.reached.result()
        self._case.answered[self._route.name] = Answered(*self._asked, start)
        return start

    def _checked(self) -> tuple[int, int] | None:
        if self._checkpoint is None or not self._checkpoint.reached.done():
            return None
        start = self._checkpoint.reached.result()
        if start.logprobs is not None:  # a count, where a server's usage so far is only an estimate
            return len(start.text), len(start.logprobs)
        return len(start.text), start.usage.output_tokens - start.usage.reasoning_tokens

    async def _whole(self) -> Draft:
        self._account.pay(self._priced(self._search))
        if isinstance(self._found.evidence, KenrouteError):
            return self.failed(self._found.evidence)
        assert isinstance(self._found.evidence, Retrieved)
        passages = self._found.evidence.passages
        try:
            prompt = self._prompt(passages)
            self._asked = prompt, passages
            with self._case.call.clock.slowed(self._share):
                answer = await self._bench.backend(self._route.model).answer(prompt)
            draft = self._finished(Answered(prompt, passages, answer))
            fault = await abroken(prompt.settings, answer.text, answer.tool_calls, answer.finish_reason)
            if not fault and self._is_cut_by_us(prompt, answer):
                fault = CUT
            return replace(draft, broken=fault)
        except KenrouteError as error:
            return self.failed(error)
        finally:
            self._account.settle_all(self._meter.reserved, 0.0)

    def failed(self, error: KenrouteError) -> Draft:
        spent = self._billed()
        return Draft(work=self._priced(spent), spent=spent, error=error, released=self._outlet.released)

    def _prompt(self, passages: Sequence[Passage]) -> Prompt:
        may_stream = self._case.call.on_text and (self._checkpoint or self._streams)
        return replace(
            self._meter.attach(prompt_for(self._bench, self._route, self._case, passages)),
            capture=capture_for(self._bench.policy, {raw_signal(key.name).needs for key in self._captured}),
            on_text=self._outlet.write if may_stream else None,
            watch=self._checkpoint.watch if self._checkpoint else None,
            watch_after=self._route.verify_after or 0,
        )

    def _finished(self, answered: Answered) -> Draft:
        answer, spent = answered.generation, self._billed()
        if self._unit not in spent:
            unsettled = self._unsettled(answered)
            self._account.pay(self._priced(unsettled), self._meter.reserved)
            spent = {**spent, **unsettled}
        self._case.answered[self._route.name] = answered
        warnings = [*self._found.warnings, *answer.warnings]
        if answer.usage.reported_cost is None or self._bench.policy.cost_unit != "usd":
            warnings += unpriced(self._bench.policy, self._route.model)
        if answer.finish_reason == "length":
            fix = "the spend cap allows no more" if self._meter.has_lowered else "raise max_tokens"
            warnings.append(f"the answer was cut off after {answer.usage.output_tokens} tokens; {fix}")
        return Draft(
            text=answer.text,
            finish_reason=answer.finish_reason,
            tool_calls=answer.tool_calls,
            sources=answered.passages,
            model=self._bench.backend(self._route.model).name,
            usage=answer.usage,
            tokens=answer.tokens,
            work=self._priced(spent),
            spent=spent,
            warnings=tuple(warnings),
            released=self._outlet.released,
            checked=self._checked(),
            thinking=answer.thinking,
            refused=answer.refused,
            state=answer.state,
            logprobs=answer.raw_logprobs,
            version=answer.version,
        )

    def _is_cut_by_us(self, prompt: Prompt, answer: Generation) -> bool:
        """A limit that the caller or the policy chose is meant. An answer whose start was accepted is final."""
        if answer.finish_reason != "length" or self._checked():
            return False
        if not self._bench.policy.in_process(self._route.model):
            return answer.is_cut_by_us
        return "max_tokens" in prompt.defaults

    def _billed(self) -> Spent:
        if not self._meter.settled:
            return self._search
        return {**self._search, self._unit: tuple(self._meter.settled)}

    def _unsettled(self, answered: Answered) -> Spent:
        """The work of a back end that sends no bill. A prompt that the gate has read too is a unit of its own."""
        policy, model, query = self._bench.policy, self._route.model, self._case.query
        answer = answered.generation
        read, written = answer.usage.input_tokens - answer.cached_tokens, answer.usage.output_tokens
        if policy.gate.layout == "shared" and model == policy.gate_model:
            asked = replace(query, messages=query.messages[: query.turn + 1])
            if answered.prompt.messages == answer_messages(policy.generation, asked):
                return {"prompt": (Spend(model, Usage(read, 0)),), self._unit: (Spend(model, Usage(0, written)),)}
        return {self._unit: (Spend(model, Usage(read, written)),)}

    def _priced(self, spent: Spent) -> Work:
        return priced(self._bench.policy, spent, self._bench.count_parameters)
