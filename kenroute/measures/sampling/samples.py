"""Further answers to a route's prompt, for semantic entropy and mutual information."""

from collections.abc import Sequence
from functools import partial

from kenroute.capabilities import Capability
from kenroute.errors import KenrouteError, SignalError
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.nli.lockstep import Serve, in_lockstep
from kenroute.measures.nli.metering import PaidPairs, serve
from kenroute.measures.sampling.samplers import LocalSampler, MaskedSampler, RemoteSampler, Sampler, masked_model
from kenroute.measures.workbench import Workbench
from kenroute.models.backend import Prompt
from kenroute.models.encoders.masked import Fill
from kenroute.models.encoders.nli import serving_nli
from kenroute.models.engine.scheduler import Job
from kenroute.models.loading.cache import shared
from kenroute.signals.encoders import Judge
from kenroute.signals.evidence import SampledPairs, Samples
from kenroute.signals.studied.semantic import effective_size
from kenroute.signals.studied.steering import is_plain, sample

_ROWS_AT_ONCE = 16  # their caches live between jobs, where the scheduler does not count them
_LEAST_EFFECTIVE = 0.4


def _sampled(name: str, turns: int, bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    options, model = bench.policy.options(name), bench.policy.route(route).model
    can_steer = bench.policy.gives(model, Capability.LOGITS) or options.masked is not None
    if not can_steer and not is_plain(options.steering, False):
        raise SignalError(f"steering needs the logits of '{model}', which it cannot give; set steering.strength to 0")
    nli = shared(serving_nli, options.nli)
    servers: dict[type, Serve] = {PaidPairs: partial(serve, nli)}
    sampler: type[Sampler]
    if options.masked:
        sampler, servers[Fill] = MaskedSampler, masked_model(options.masked).fill
    elif can_steer:
        sampler, servers[Job] = LocalSampler, bench.local(model).engine.run
    else:
        sampler, servers[Prompt] = RemoteSampler, bench.backend(model).generate

    measured = []
    for start in range(0, len(cases), _ROWS_AT_ONCE):
        rows = [sampler(bench, route, case, options) for case in cases[start : start + _ROWS_AT_ONCE]]
        tasks = []
        for one in rows:
            drawing = sample(
                one.draw,
                one.question,
                options,
                one.prompt.seed,
                turns=turns,
                can_steer=can_steer,
                draw_all=one.together(),
            )
            tasks.append(one.run(drawing, {Judge: one.judge}))
        for one, found in zip(rows, in_lockstep(tasks, servers), strict=True):
            work = one.shared_work | {f"{name}:{route}": Spend(model, one.usage, one.tflop)}
            evidence = SampledPairs(**vars(found)) if turns == 2 and isinstance(found, Samples) else found
            measured.append(Measured(evidence, work, _warnings(name, found)))
    return measured


def _warnings(name: str, found: Samples | KenrouteError) -> tuple[str, ...]:
    if isinstance(found, KenrouteError):
        return ()
    size = effective_size(found)
    if size >= _LEAST_EFFECTIVE * len(found.texts):
        return ()
    return (f"{name} rests on {size:.1f} effective samples of {len(found.texts)}; lower steering.max_strength",)


samples = partial(_sampled, "semantic_entropy", 1)
sampled_pairs = partial(_sampled, "mutual_information", 2)
