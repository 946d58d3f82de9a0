"""One request to one route's model, from the prompt to the priced draft."""

import asyncio
import threading
from collections.abc import Sequence
from dataclasses import replace

from kenroute.cascades.checkpoint import Checkpoint, split_at_checkpoint, twin_name
from kenroute.cascades.contract import abroken
from kenroute.cascades.costs import priced, unpriced
from kenroute.cascades.needs import CUT, Draft, Spent
from kenroute.cascades.spending.account import OverRequestCap
from kenroute.cascades.spending.meter import Meter
from kenroute.cascades.ticket import Ticket
from kenroute.errors import BudgetError, KenrouteError
from kenroute.measures.answers import passages_for, prompt_for
from kenroute.measures.case import Answered, Case, Measured, Spend
from kenroute.measures.inside.capture import capture_for
from kenroute.messages.native import Piece, Relayed
from kenroute.models.backend import Generation, Prompt
from kenroute.policies.prompts import answer_messages
from kenroute.records import Passage, Usage
from kenroute.signals.evidence import Retrieved
from kenroute.signals.registry import needs_of
from kenroute.signals.signal import Key


class Outlet:
    """Passes a draft's text to the caller. It does not refer to the case, which would keep the case's cache alive."""

    def __init__(self, case: Case) -> None:
        self._on_text, self._on_piece = case.call.on_text, case.call.on_piece
        self._pieces: list[Piece] = []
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
        for piece in self._pieces:
            self.show(piece)
        self.write("")

    def show(self, piece: Piece) -> None:
        """Thinking alone does not bind: another route's text may still follow it."""
        if not self._is_open:
            self._pieces.append(piece)
        elif self._on_piece:
            self.released |= isinstance(piece, Relayed)
            self._on_piece(piece)


class Drafting:
    """`captured` names the signals to capture while the model answers.

    With a `share` of the request's cap, other routes answer at the same time, and no text is streamed.
    """

    def __init__(self, ticket: Ticket, route: str, captured: Sequence[Key], share: float | None = None) -> None:
        self._ticket, self._policy, self._captured = ticket, ticket.bench.policy, captured
        self._route = spec = self._policy.route(route)
        self._outlet = Outlet(ticket)
        self._unit = f"answer:{route}"
        self._search: Spent = {}
        is_judged_whole = ticket.query.settings.has_form  # as a tool call or a JSON reply is
        self._checkpoint = Checkpoint() if spec.verify_after and not is_judged_whole else None
        self._streams = share is None and not spec.verify and (self._policy.is_final(spec) or not is_judged_whole)
        self._meter = Meter(ticket, spec.model, ticket.account.room / 2 if self._checkpoint else share)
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
        draft, ticket, route = await self._whole(), self._ticket, self._route.name
        await ticket.account.written()
        if draft.finish_reason == "length" and self._meter.has_lowered:  # it would stand for the model's whole answer
            kind = OverRequestCap if self._meter.took_all_room else BudgetError
            return self._failed(kind("the spend cap left too little for a whole answer; raise it"))
        if self._route.verify_after and not draft.error:
            ticket.answered[twin_name(route)] = ticket.answered[route]
        if not draft.checked:
            return draft
        self._show_start()
        spent = split_at_checkpoint(draft.spent, route, draft.checked[1])
        return replace(draft, spent=priced(self._policy, spent, ticket.bench))

    def _show_start(self) -> Generation:
        assert self._checkpoint
        start = self._checkpoint.reached.result()
        self._ticket.answered[self._route.name] = Answered(*self._asked, start)
        return start

    def _checked(self) -> tuple[int, int] | None:
        if self._checkpoint is None or not self._checkpoint.reached.done():
            return None
        start = self._checkpoint.reached.result()
        if start.logprobs is not None:  # a count, where a server's usage so far is only an estimate
            return len(start.text), len(start.logprobs)
        return len(start.text), start.usage.output_tokens - start.usage.reasoning_tokens

    async def _whole(self) -> Draft:
        ticket, route = self._ticket, self._route
        if route.retriever or self._policy.in_process(route.model):
            found, share = await ticket.together(_prepare, route.name)
        else:
            found, share = _prepare(route.name, [ticket])[0]
        self._search = ticket.pay(found.work)
        if isinstance(found.evidence, KenrouteError):
            return self._failed(found.evidence)
        assert isinstance(found.evidence, Retrieved)
        passages = found.evidence.passages
        try:
            prompt = self._prompt(passages)
            self._asked = prompt, passages
            backend = ticket.bench.backend(route.model)
            with ticket.call.clock.slowed(share):
                answer = await backend.answer(prompt)
            ticket.answered[route.name] = Answered(prompt, passages, answer)
            spent = self._billed()
            if not self._meter.settled:
                spent |= ticket.pay(self._unbilled(prompt, answer), self._meter.reserved)
        except KenrouteError as error:
            return self._failed(error)
        finally:
            ticket.account.settle(0.0, self._meter.reserved)
        return Draft(
            text=answer.text,
            finish_reason=answer.finish_reason,
            tool_calls=answer.tool_calls,
            sources=passages,
            model=backend.name,
            usage=answer.usage,
            tokens=answer.tokens,
            spent=spent,
            warnings=found.warnings + self._warnings(answer),
            released=self._outlet.released,
            checked=self._checked(),
            broken=await self._fault(prompt, answer),
            version=answer.version,
            is_opaque=answer.is_opaque,
        )

    def _failed(self, error: KenrouteError) -> Draft:
        return Draft(spent=self._billed(), error=error, released=self._outlet.released)

    def _prompt(self, passages: Sequence[Passage]) -> Prompt:
        may_stream = self._ticket.call.on_text and (self._checkpoint or self._streams)
        return replace(
            self._meter.attach(prompt_for(self._ticket.bench, self._route, self._ticket, passages)),
            capture=capture_for(self._policy, {needs_of(key) for key in self._captured}),
            on_text=self._outlet.write if may_stream else None,
            on_piece=self._outlet.show if may_stream and self._ticket.call.on_piece else None,
            watch=self._checkpoint.watch if self._checkpoint else None,
            watch_after=self._route.verify_after or 0,
        )

    def _warnings(self, answer: Generation) -> tuple[str, ...]:
        warnings = answer.warnings
        if answer.usage.reported_cost is None or self._policy.cost_unit != "usd":
            warnings += unpriced(self._policy, self._route.model)
        if answer.finish_reason == "length":
            fix = "the spend cap allows no more" if self._meter.has_lowered else "raise max_tokens"
            warnings += (f"the answer was cut off after {answer.usage.output_tokens} tokens; {fix}",)
        return warnings

    async def _fault(self, prompt: Prompt, answer: Generation) -> str | None:
        """A limit that the caller or the policy chose is meant. An answer whose start was accepted is final."""
        if answer.is_opaque and not answer.tool_calls:
            return None
        fault = await abroken(prompt.settings, answer.text, answer.tool_calls, answer.finish_reason)
        if fault or answer.finish_reason != "length" or self._checked():
            return fault
        is_ours = answer.is_cut_by_us
        if self._policy.in_process(self._route.model):
            is_ours = "max_tokens" in prompt.defaults
        return CUT if is_ours else None

    def _billed(self) -> dict[str, tuple[Spend, ...]]:
        bills = {self._unit: tuple(self._meter.settled)} if self._meter.settled else {}
        return {**self._search, **priced(self._policy, bills, self._ticket.bench)}

    def _unbilled(self, prompt: Prompt, answer: Generation) -> dict[str, Spend]:
        """The work of a back end that sends no bill. A prompt that the gate has read too is a unit of its own."""
        policy, model, query = self._policy, self._route.model, self._ticket.query
        read, written = answer.usage.input_tokens - answer.cached_tokens, answer.usage.output_tokens
        if policy.gate.layout == "shared" and model == policy.gate_model:
            asked = replace(query, messages=query.messages[: query.turn + 1])
            if prompt.messages == answer_messages(policy.generation, asked):
                return {"prompt": Spend(model, Usage(read, 0)), self._unit: Spend(model, Usage(0, written))}
        return {self._unit: Spend(model, Usage(read, written))}


def restore(ticket: Ticket, route: str, draft: Draft) -> None:
    """Put an earlier answer back, so that more signals can be read from it."""
    spec = ticket.bench.policy.route(route)
    meter = Meter(ticket, spec.model)  # samples of it are under the caps too
    prompt = meter.attach(prompt_for(ticket.bench, spec, ticket, draft.sources))
    generation = Generation(draft.text, draft.finish_reason, draft.usage, draft.tool_calls, tokens=draft.tokens)
    if draft.checked:
        characters, tokens = draft.checked
        usage = Usage(draft.usage.input_tokens, tokens)
        generation = Generation(draft.text[:characters], "stopped", usage, tokens=draft.tokens[:tokens])
    ticket.answered[route] = Answered(prompt, draft.sources, generation)


def _prepare(name: str, tickets: Sequence[Ticket]) -> list[tuple[Measured, float]]:
    """Each ticket's passages, and its share of the model's time, since the rows of a batch decode together."""
    bench = tickets[0].bench
    route = bench.policy.route(name)
    found = passages_for(bench, route, tickets)
    if not bench.policy.in_process(route.model):
        return [(one, 1.0) for one in found]
    try:
        if not all(isinstance(one.evidence, KenrouteError) for one in found):
            bench.backend(route.model).load()  # here, since loading would stall the event loop
    except KenrouteError as error:
        found = [replace(one, evidence=error) for one in found]
    return [(one, 1 / len(tickets)) for one in found]
