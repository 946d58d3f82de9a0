"""`kenroute serve`."""

import logging
from importlib.util import find_spec
from typing import Annotated

import typer

from kenroute.cli import answering
from kenroute.cli.terminal.console import note
from kenroute.concurrency import shared_loop
from kenroute.errors import InputError, KenrouteError
from kenroute.router.operations.cluster import joins_a_cluster, require_ray
from kenroute.serving.settings import ServerSettings, key_digest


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
) -> None:
    """Serve a policy behind OpenAI's chat completions and Responses APIs and Anthropic's Messages API."""
    on_ray = bool(replicas or max_replicas)
    if max_replicas and max_replicas < (replicas or 1):
        raise InputError(f"--max-replicas {max_replicas} is below --replicas {replicas}; raise it or leave it out")
    digest = key_digest(host, on_cluster=on_ray and joins_a_cluster())
    if on_ray:
        require_ray()
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        if find_spec(module) is None:
            raise KenrouteError(f"{module} is not installed; install kenroute's extra: pip install 'kenroute[serve]'")
    from kenroute.serving.metrics import Metrics
    from kenroute.serving.server import Server, listen
    from kenroute.serving.service import Service

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    settings = ServerSettings(digest, max_body_bytes, max_queue, drain_seconds)
    if not on_ray:
        if find_spec("uvloop"):  # the extra has it everywhere but on Windows
            import uvloop

            shared_loop(uvloop.new_event_loop)
        with listen(host, port) as listener:  # first, so that a port in use is reported before anything slow
            chosen = answering.chosen_policy(policy, local, [escalate_to], prices)
            metrics = Metrics()
            router = answering.open_router(chosen, docs, _observer=metrics)
            Server(Service(router, metrics, settings), listener, note).run_until_stopped()
        return
    from kenroute.serving.replicas import run_replicas

    if not joins_a_cluster():
        with listen(host, port) as listener:
            port = listener.getsockname()[1]
    elif port == 0:
        raise InputError("--port 0 cannot find a port that is free on every node; name one")
    chosen = answering.chosen_policy(policy, local, [escalate_to], prices)
    loaded = answering.open_router(chosen, docs).policy
    run_replicas(loaded, settings, host, port, replicas or 1, max_replicas or replicas or 1, note)
