"""One serving process: the application under uvicorn."""

import gc
import os
import socket
import sys
import threading
from functools import partial
from typing import Any

import uvicorn

from sircplus.backends.choice import open_backend
from sircplus.process import claim_process
from sircplus_service.app import create_app
from sircplus_service.http.connection import Connection, OpenConnections
from sircplus_service.memory import Ledger, unmap_large_blocks
from sircplus_service.service import Service
from sircplus_service.settings import Settings
from sircplus_service.signals import on_hangup, on_stop

# Longer than a load balancer's usual 60, so that it never reuses a connection as we close it.
_KEEP_ALIVE_SECONDS = 75
# For reloads, the review folder, metrics, and clients accepted in one turn of the event loop.
_SPARE_FILES = 128
_PIPES_PER_THREAD = 6  # to its decoding processes


class Worker:
    """Loads the bundle onto the device that its `number` picks, and serves it."""

    def __init__(
        self,
        settings: Settings,
        listener: socket.socket,
        number: int = 0,
        ledger: Ledger | None = None,
    ) -> None:
        claim_process()
        unmap_large_blocks()
        gc.freeze()  # else each full collection stops the process to walk all that was imported
        asked_while_loading = threading.Event()
        on_hangup(asked_while_loading.set)
        backend = open_backend(settings.device, settings.worker_threads, worker=number)
        service = self._service = Service(settings, backend, ledger, number)
        self.reload, self.health = service.bundle.request_reload, service.health
        on_hangup(self.reload)
        if asked_while_loading.is_set():
            self.reload()
        others = OpenConnections(_connection_limit(service.shares.connections, backend.threads))
        connection: Any = partial(Connection, head_timeout=settings.request_timeout, others=others)
        config = uvicorn.Config(
            create_app(service),
            http=connection,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.request_timeout) + 5,
        )
        self._server, self._listener = uvicorn.Server(config), listener
        # uvicorn ends by passing the signal on to the earlier handler: the default would make a
        # clean stop look like a crash.
        on_stop(self.stop)

    def run(self) -> None:
        """Serve until stopped."""
        self._server.run([self._listener])
        predictor = self._service.predictor
        if predictor.decoders.stuck(0) or predictor.batcher.is_busy:
            os._exit(0)  # a normal exit would unload libraries under the threads that run in them

    def stop(self) -> None:
        """From any thread: take no new client, and finish the requests in flight."""
        self._server.should_exit = True


def _connection_limit(wanted: int, threads: int) -> int:
    """How many connections may be open, once the limit on open files has been raised for them."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = _SPARE_FILES + _PIPES_PER_THREAD * threads
    files = wanted + spare
    if hard != resource.RLIM_INFINITY:
        files = min(files, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
        except ValueError:  # macOS allows less than its hard limit says
            files = soft
    return max(files - spare, files // 2)
