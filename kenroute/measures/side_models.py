"""The models that signals bring with them, so that they can be fetched and loaded before the first query."""

from collections.abc import Iterable

from kenroute.measures.pool import query_embedder
from kenroute.policies.schema import Policy
from kenroute.signals.encoders import EncoderSpec, NliSpec, RankerSpec
from kenroute.signals.studied.semantic import MaskedSpec


def side_models(policy: Policy, signals: Iterable[str]) -> list[EncoderSpec]:
    names = ("semantic_entropy" if name == "semantic_shape" else name for name in signals)
    values = (value for name in names for value in vars(policy.options(name)).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, EncoderSpec)))


def load_side_models(policy: Policy, signals: Iterable[str]) -> None:
    if "query_embedding" in (signals := list(signals)):
        query_embedder(policy).load()
    for spec in side_models(policy, signals):
        from kenroute.measures.samples import masked_model
        from kenroute.models.encoders.headed import Reranker
        from kenroute.models.encoders.nli import serving_nli
        from kenroute.models.loading.cache import shared

        if isinstance(spec, NliSpec):
            shared(serving_nli, spec)
        elif isinstance(spec, RankerSpec):
            shared(Reranker, spec)
        elif isinstance(spec, MaskedSpec):
            masked_model(spec)
