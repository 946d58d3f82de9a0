"""Signals of the query's own tokens."""

from kenroute.signals.evidence import QueryLength, QueryState, QueryTokens
from kenroute.signals.signal import AT_LEAST_ZERO, AT_MOST_ZERO, Signal


def query_logprob(query: QueryTokens, _: object) -> float:
    return float(query.logprobs.mean()) if len(query.logprobs) else 0.0


SIGNALS = (
    Signal("query_logprob", QueryTokens, query_logprob, 1, AT_MOST_ZERO),
    Signal("query_tokens", QueryLength, lambda q, _: q.tokens, -1, AT_LEAST_ZERO),
    Signal("query_state", QueryState, lambda q, _: q.state, 0, vector=True),
)
