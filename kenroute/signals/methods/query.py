"""Signals of the query's own tokens, among them the baselines of Internal Confidence (arXiv 2506.09669)."""

import math

import numpy as np
from pydantic import Field

from kenroute.options import Options
from kenroute.signals.evidence import AssessmentState, PromptState, QueryLength, QueryState, QueryText, QueryTokens
from kenroute.signals.signal import AT_LEAST_ZERO, AT_MOST_ZERO, PROBABILITY, Signal


class MinKOptions(Options):
    tokens: int = Field(5, ge=1)


def query_logprob(query: QueryTokens, _: object) -> float:
    return float(query.logprobs.mean()) if len(query.logprobs) else 0.0


def query_min_k_logprob(query: QueryTokens, options: MinKOptions) -> float:
    return query_logprob(QueryTokens(np.sort(query.logprobs)[: options.tokens]), options)


SIGNALS = (
    Signal("query_logprob", QueryTokens, query_logprob, 1, AT_MOST_ZERO),
    Signal("query_min_k_logprob", QueryTokens, query_min_k_logprob, 1, AT_MOST_ZERO, MinKOptions),
    Signal("query_perplexity", QueryTokens, lambda q, o: math.exp(-query_logprob(q, o)), -1, (1.0, math.inf)),
    Signal("query_surprisal", QueryTokens, lambda q, _: abs(q.logprobs.sum()), -1, AT_LEAST_ZERO),
    Signal("query_max_surprisal", QueryTokens, lambda q, _: abs(q.logprobs.min(initial=0)), -1, AT_LEAST_ZERO),
    Signal("query_tokens", QueryLength, lambda q, _: q.tokens, -1, AT_LEAST_ZERO),
    Signal("structured", QueryText, lambda q, _: q.structured, 0, PROBABILITY),
    Signal("prompt_state", PromptState, lambda p, _: p.state, 0, vector=True),
    Signal("assessment_state", AssessmentState, lambda p, _: p.state, 0, vector=True),
    Signal("query_state", QueryState, lambda q, _: q.state, 0, vector=True),
)
