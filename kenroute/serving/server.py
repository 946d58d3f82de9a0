"""Running the app in this process, under uvicorn."""

import asyncio
import socket
import time
from collections.abc import Callable
from concurrent.futures import wait
from types import FrameType

import uvicorn

from kenroute.concurrency import in_thread, submit
from kenroute.errors import InputError
from kenroute.models.remote.billing.bill import unheeded
from kenroute.serving.app import with_shortcut
from kenroute.serving.reloading import reloading
from kenroute.serving.service import Service
from kenroute.serving.settings import url_of
from kenroute.telling import Note

_IDLE_SECONDS = 75  # longer than clients and load balancers keep a connection, so that they close it first
_LAST_WRITES = 2  # seconds after the drain, for its errors to be sent


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; streams need it
    return listener


class Server(uvicorn.Server):
    """Answers /health while the models load. A first SIGTERM or Ctrl-C drains it, and a second ends the drain.

    SIGHUP calls `reload`, on a thread.
    """

    def __init__(
        self, service: Service, listener: socket.socket, note: Note, reload: Callable[[], None] | None = None
    ) -> None:
        super().__init__(
            uvicorn.Config(
                with_shortcut(service),
                lifespan="off",
                ws="none",
                log_level="warning",
                use_colors=False,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=_IDLE_SECONDS,
            )
        )
        self._service, self._listener, self._note = service, listener, note
        self.url = url_of(*listener.getsockname()[:2])
        self._drain_until: float | None = None
        self._reload = reload

    def run_until_stopped(self) -> None:
        """Raises the error of a model that cannot be loaded."""
        self._note(f"listening at {self.url}; loading the models")
        try:
            with self.capture_signals(), reloading(self._reload, self._note):
                loading = submit(in_thread(self._load))
                serving = submit(self.serve([self._listener]))  # on the router's loop, so no request changes threads
                while not serving.done():
                    wait([serving], 0.2)  # a signal that lands on another thread does not end a wait
                serving.result()
        finally:
            self._service.close(max((self._drain_until or 0) - time.monotonic(), 0))
        if loading.done() or self._drain_until is None:
            loading.result()

    def stop(self) -> None:
        patience = self._service.settings.drain_seconds if self._drain_until is None else 0
        self._drain_until = time.monotonic() + patience
        self._service.state, self.should_exit = "draining", True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.stop()  # uvicorn's own handler raises the signal again at the end, and a drained server should exit 0

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._service.queue_length:
            self._note(f"draining {self._service.queue_length} requests")
        closing = asyncio.create_task(super().shutdown(sockets))
        while (unheeded or not closing.done()) and time.monotonic() < (self._drain_until or 0):
            await asyncio.sleep(0.05)
        self._service.abort()
        await asyncio.wait([closing], timeout=_LAST_WRITES)
        closing.cancel()
        # Now, while the ledger can still be written. The next process would wait for what is left open.
        await asyncio.gather(*(task for task in unheeded if task.cancel()), return_exceptions=True)

    def _load(self) -> None:
        try:
            self._service.load()
        except BaseException:
            self.should_exit = True
            raise
        if self._service.state == "ready":
            self._note(f"ready at {self.url}")
