"""`kenroute serve`."""

import logging
import os
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kenroute.cli import answering
from kenroute.cli.choices import Choices
from kenroute.cli.sweep import with_target
from kenroute.cli.terminal.console import note
from kenroute.cli.tune import ApiKeyOption, UrlOption
from kenroute.concurrency import shared_loop
from kenroute.errors import InputError, KenrouteError
from kenroute.router.operations.cluster import joins_a_cluster, require_ray
from kenroute.serving.settings import ServerSettings, key_digest
from kenroute.sharing import SharedState

if TYPE_CHECKING:
    from kenroute.policies.schema import Policy


@with_target
def serve(
    policy: answering.PolicyOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a key in KENROUTE_API_KEY.")] = "127.0.0.1",
    docs: answering.DocsOption = None,
    local: answering.LocalOption = None,
    escalate_to: answering.EscalateOption = None,
    prices: answering.PricesOption = None,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="A larger body gets 413.")] = ServerSettings.max_body_bytes,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Requests under way or waiting; one more gets 429.")
    ] = ServerSettings.max_queue,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help="How long requests may take to finish after SIGTERM.")
    ] = ServerSettings.drain_seconds,
    replicas: Annotated[int | None, typer.Option(min=1, help="Run this many replicas on Ray Serve.")] = None,
    max_replicas: Annotated[int | None, typer.Option(min=1, help="Add replicas under load, up to this many.")] = None,
    state: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="KENROUTE_STATE", help="redis://HOST, for what replicas must share."),
    ] = None,
    learn: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Start on the baseline and get cheaper. DIR keeps what it learns."),
    ] = None,
    budget: Annotated[float | None, typer.Option(metavar="USD", help="The most to spend on learning in a day.")] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="M", help="With --learn: the model that you use today.")
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="M", help="With --learn: a cheaper candidate. Repeatable.")
    ] = None,
    judge: Annotated[
        str | None, typer.Option(metavar="M", help="With --learn: says which of two differing answers is better.")
    ] = None,
    url: UrlOption = None,
    api_key_env: ApiKeyOption = None,
    **target: Any,
) -> None:
    """Serve a policy behind OpenAI's chat completions and Responses APIs and Anthropic's Messages API."""
    on_ray = bool(replicas or max_replicas)
    if max_replicas and max_replicas < (replicas or 1):
        raise InputError(f"--max-replicas {max_replicas} is below --replicas {replicas}; raise it or leave it out")
    if on_ray and learn:
        raise InputError("--learn does not run on Ray; start each replica with the same --learn options and --state")
    choices = Choices(
        policy, docs, local, escalate_to, prices, baseline, model, judge, url, api_key_env, budget, target
    )
    choices.check(learns=learn is not None)
    digest = key_digest(host, on_cluster=on_ray and joins_a_cluster())
    if on_ray:
        require_ray()
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        if find_spec(module) is None:
            raise KenrouteError(f"{module} is not installed; install kenroute's extra: pip install 'kenroute[serve]'")
    from kenroute.serving.server import listen

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    settings = ServerSettings(digest, max_body_bytes, max_queue, drain_seconds)
    shared = SharedState(state) if state else None
    if shared:
        shared.check()
    if not on_ray:
        _serve_here(choices, settings, host, port, shared, learn)
        return
    from kenroute.serving.replicas import run_replicas

    if not joins_a_cluster():
        with listen(host, port) as listener:
            port = listener.getsockname()[1]
    elif port == 0:
        raise InputError("--port 0 cannot find a port that is free on every node; name one")
    read = partial(choices.read_policy, shares_cap=bool(shared))
    run_replicas(read, settings, state, host, port, replicas or 1, max_replicas or replicas or 1, note)


def _serve_here(
    choices: Choices, settings: ServerSettings, host: str, port: int, shared: SharedState | None, learn: Path | None
) -> None:
    from kenroute.serving.metrics import Metrics
    from kenroute.serving.server import Server, listen
    from kenroute.serving.service import Service

    if find_spec("uvloop"):  # the extra has it everywhere but on Windows
        import uvloop

        shared_loop(uvloop.new_event_loop)
    with listen(host, port) as listener:  # first, so that a port in use is reported before anything slow
        metrics, school, shares_cap = Metrics(), None, bool(shared)
        if learn:
            from kenroute.learning.school import School

            school = School(choices.read_course(shares_cap), learn, shared, metrics, note)
        policy = school.policy() if school else choices.read_policy(shares_cap)
        _spare_a_core(policy)
        service = Service(policy, settings, metrics, shared, school)

        def reload() -> None:
            if school:
                school.take(choices.read_course(shares_cap))
            else:
                service.swap(choices.read_policy(shares_cap))

        Server(service, listener, note, reload).run_until_stopped()


def _spare_a_core(policy: "Policy") -> None:
    """For the event loop, where only the embedder runs here. All its threads wait for one that lost its core."""
    if not (policy.retrievers or any(spec.in_process for spec in policy.models.values())):
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        os.environ.setdefault("OMP_NUM_THREADS", str(min(max(cores - 1, 1), 4)))  # torch is not imported yet
