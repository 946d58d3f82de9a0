"""Running the app as replicas on Ray Serve."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from fastapi import FastAPI

from kenroute.errors import KenrouteError
from kenroute.policies.loading import parse_policy
from kenroute.policies.schema import Policy
from kenroute.records import Json
from kenroute.router.operations.cluster import joins_a_cluster, last_line, ray_for
from kenroute.serving.app import create_app
from kenroute.serving.metrics import Metrics
from kenroute.serving.reloading import reloading
from kenroute.serving.service import Service
from kenroute.serving.settings import ServerSettings, url_of
from kenroute.sharing import SharedState
from kenroute.telling import Note

APPLICATION = "kenroute"
_TARGET = 32  # requests in each replica: half a local batch, which leaves room while another replica loads
_CLOSING_SECONDS = 3


class Replica:
    """Ray sends a replica no request until its constructor has returned, so the models load there."""

    def __init__(self, policy: Json, settings: ServerSettings, state: str | None) -> None:
        from ray import serve

        metrics = Metrics(replica=f"{serve.get_replica_context().replica_id.unique_id}-{os.getpid()}")
        self._service = Service(
            parse_policy(policy, Path.cwd()), settings, metrics, SharedState(state) if state else None
        )
        self._service.load()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service)

    async def __del__(self) -> None:  # Ray awaits this once the replica has drained
        if hasattr(self, "_service"):
            await asyncio.to_thread(self._service.close, _CLOSING_SECONDS)


def run_replicas(
    read: Callable[[], Policy],
    settings: ServerSettings,
    state: str | None,
    host: str,
    port: int,
    least: int,
    most: int,
    note: Note,
) -> None:
    """Deploy, and on SIGTERM or Ctrl-C drain the replicas and remove them. On SIGHUP, Ray replaces them in turn."""
    policy = read()
    with ray_for(most) as each:
        from ray import serve
        from ray.exceptions import RayError
        from ray.serve.exceptions import RayServeException

        scaling = {
            "min_replicas": least,
            "max_replicas": most,
            "target_ongoing_requests": min(_TARGET, settings.max_queue / 2),
            "upscale_delay_s": 10,
        }
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        deployment = serve.deployment(
            serve.ingress()(Replica),
            ray_actor_options=each,
            # Ray's default of 5 would cap the batch. Above our own limit, a full replica answers with a proper 429.
            max_ongoing_requests=2 * settings.max_queue + 8,
            max_queued_requests=settings.max_queue,
            graceful_shutdown_timeout_s=settings.drain_seconds + _CLOSING_SECONDS,
            max_constructor_retry_count=3,
            logging_config=quiet,
            **({"autoscaling_config": scaling} if most > least else {"num_replicas": least}),
        )

        def deploy(policy: Policy) -> None:
            serve.run(deployment.bind(policy.to_dict(), settings, state), name=APPLICATION)

        note(f"starting replicas: {least}, each with {each['num_cpus']:g} CPU and {each['num_gpus']:g} GPU")
        try:
            serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
            deploy(policy)
            stop = threading.Event()
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: stop.set())
            with reloading(lambda: deploy(read()), note):
                note(f"ready at {url_of(host, port)}")
                while not stop.wait(0.5):  # a signal that lands on one of Ray's threads does not end a wait
                    pass
        except (RuntimeError, RayError, RayServeException) as error:
            raise KenrouteError(f"the replicas did not start: {last_line(error)}") from error
        finally:
            if APPLICATION in serve.status().applications:
                serve.delete(APPLICATION)
            if not joins_a_cluster():
                serve.shutdown()
