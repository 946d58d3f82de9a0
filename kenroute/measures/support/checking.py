"""Checking an answer against its passages, without I/O: words first, and the NLI model on a shortlist."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kenroute.measures.support import questions, swaps
from kenroute.measures.support.claims import SIGNPOSTS, Claim, claims, terms
from kenroute.measures.support.shortlist import Premises, Sentence, Terms
from kenroute.records import Citation, Passage, distinct
from kenroute.signals.encoders import Inquiry, Judgements, unmarked
from kenroute.signals.evidence import Support
from kenroute.signals.methods.support import SUPPORTED

_FEW = 3  # terms beyond the question's. A claim with no more states one fact, and shared words prove nothing of it
_SURE = 0.95  # the support at which no wider premise is tried
_HOPELESS = 0.02  # a score by words at which the NLI model is not asked
_CLOSE = 0.75  # the share of a claim's terms in one sentence at which a contradiction is believed
_SHORT = 3  # sentences. A longer answer rests on too many places for any one of them to answer the question


@dataclass(frozen=True)
class Rank:
    """A request. The reply, from 0 to 1, is how surely the best of the texts answers the question."""

    question: str
    texts: tuple[str, ...]


@dataclass
class ClaimCheck:
    claim: Claim
    statement: str
    premises: list[list[Sentence]]  # the narrowest first
    by_words: float  # 1 where the passages hold every term
    trust: float  # in those words, where the NLI model sees no entailment
    may_be_swapped: bool
    judged: list[np.ndarray] = field(default_factory=list)  # by premise: entailment and contradiction
    settled: float | None = None  # where the words alone decide
    lead: float = 1.0  # its odds over those of its best rival, or 1 if they are higher

    @property
    def best(self) -> int:
        return int(np.argmax([one[0] for one in self.judged])) if self.judged else 0

    @property
    def support(self) -> float:
        if self.settled is not None:
            return self.settled
        entailed, contradicted = self.judged[self.best][0], min(one[1] for one in self.judged)
        worded = self.trust * self.by_words * (1 - contradicted * self.may_be_swapped)
        return float((entailed + (1 - entailed) * worded) * self.lead)


def check(question: str, answer: str, passages: Sequence[Passage], stretch: int) -> Inquiry[Support]:
    """Yields `Rank`, and `Judge`, whose reply here is [pairs, 2] of entailment and contradiction."""
    question, shortlist = questions.asked(question), Premises(passages, stretch)
    found = claims(answer, question)
    if not found or not shortlist.sentences:
        return Support(tuple(Citation(answer[c.start : c.end], c.start, c.end, False, 0.0) for c in found))
    checks = [_prepared(claim, question, shortlist, alone=len(found) == 1) for claim in found]
    judgements = Judgements("rough")

    def judge(wanted: Sequence[tuple[list[Sentence], str]]) -> Inquiry[list[np.ndarray]]:
        return judgements.of([(unmarked(shortlist.premise(premise)), unmarked(text)) for premise, text in wanted])

    todo = [one for one in checks if one.settled is None]
    while todo:
        judged = yield from judge([(one.premises[len(one.judged)], one.statement) for one in todo])
        for one, row in zip(todo, judged, strict=True):
            one.judged.append(row[::-1] if one.claim.denied else row)
        todo = [one for one in todo if one.support < _SURE and len(one.judged) < len(one.premises)]
    yield from _compare_with_rivals(checks, terms(question), shortlist, judge)

    citations = tuple(_citation(one, answer, passages, shortlist) for one in checks)
    return Support(citations, (yield from _relevance(checks, question, shortlist)))


def _compare_with_rivals(
    checks: Sequence[ClaimCheck], asked: Terms, shortlist: Premises, judge: Callable
) -> Inquiry[None]:
    """A small NLI model passes a swapped value that its premise also holds, but it likes the right one better."""
    contests = []
    for one in checks:
        if one.judged and one.support >= SUPPORTED and not one.claim.denied:
            premise = " ".join(map(shortlist.text, sorted(one.premises[-1])))
            if rivals := swaps.rivals(one.statement, premise, asked):
                contests.append((one, [(one.premises[-1], text) for text in (one.statement, *rivals)]))
    yield from judge([pair for _, pairs in contests for pair in pairs])  # in one batch
    for one, pairs in contests:
        own, *others = (row[0] for row in (yield from judge(pairs)))
        if max(others) >= SUPPORTED:
            one.lead = min(1.0, _odds(own) / _odds(max(others)))


def _prepared(claim: Claim, question: str, shortlist: Premises, *, alone: bool) -> ClaimCheck:
    asked, statement = terms(question), claim.text
    if alone and questions.is_fragment(claim.text, question):
        statement = questions.answered(question, claim.text)
    said, new = terms(statement), claim.terms - asked - SIGNPOSTS
    at = shortlist.best(said, asked)
    best, wide = shortlist.sentences[at], shortlist.widened(at, said, distant=len(new) > _FEW)
    missing = new - shortlist.terms
    share = len(missing) / max(1, len(claim.terms - SIGNPOSTS))
    prepared = ClaimCheck(
        claim,
        statement,
        premises=[[best], wide] if len(wide) > 1 else [wide],
        by_words=math.exp(-len(missing) * share),
        trust=1.0 if not alone or len(new) > _FEW else 0.0,
        may_be_swapped=len(said & shortlist.terms_of([best])) >= _CLOSE * len(said),
    )
    if swaps.exact_terms(claim.text) & missing:
        prepared.settled = 0.0
    elif prepared.by_words < _HOPELESS:
        prepared.settled = prepared.by_words
    elif not claim.denied and claim.text.split() == shortlist.text(best).split():
        prepared.settled = 1.0
    return prepared


def _odds(probability: float) -> float:
    return (probability + 1e-4) / (1 - probability + 1e-4)


def _relevance(checks: Sequence[ClaimCheck], question: str, shortlist: Premises) -> Inquiry[float]:
    """A small model often copies a sentence that is beside the point, and a copy is always supported."""
    supported = [one for one in checks if one.support >= SUPPORTED] or checks
    if len(checks) > _SHORT:
        return 1.0
    new = frozenset().union(*(one.claim.terms for one in checks)) - terms(question)
    if questions.lacks_amount(" ".join(one.claim.text for one in checks), new, question):
        return 0.0
    return (yield Rank(question, distinct(shortlist.premise(one.premises[-1]) for one in supported)))


def _citation(one: ClaimCheck, answer: str, passages: Sequence[Passage], shortlist: Premises) -> Citation:
    start, end, support = one.claim.start, one.claim.end, one.support
    if support < SUPPORTED:
        return Citation(answer[start:end], start, end, False, support)
    best = one.premises[0][0]
    passage = passages[best.passage]
    return Citation(
        answer[start:end], start, end, True, support, best.passage, passage.source, passage.page, shortlist.text(best)
    )
