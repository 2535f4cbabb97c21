"""One serving process: the application under uvicorn."""

import socket
import threading
from functools import partial
from typing import Any

import uvicorn

from sircplus.backends.choice import open_backend
from sircplus.process import claim_process
from sircplus_service.app import create_app
from sircplus_service.http.connection import Connection
from sircplus_service.service import Service
from sircplus_service.settings import Settings
from sircplus_service.signals import on_hangup, on_stop

# Longer than a load balancer's usual 60, so that it never reuses a connection as we close it.
_KEEP_ALIVE_SECONDS = 75


class Worker:
    """Loads the bundle onto the device that its `number` picks."""

    def __init__(self, settings: Settings, listener: socket.socket, number: int = 0) -> None:
        claim_process()
        asked_while_loading = threading.Event()
        on_hangup(asked_while_loading.set)
        backend = open_backend(settings.device, settings.worker_threads, worker=number)
        service = Service(settings, backend)
        self.reload = service.bundle.request_reload
        on_hangup(self.reload)
        if asked_while_loading.is_set():
            self.reload()
        connection: Any = partial(Connection, head_timeout=settings.request_timeout)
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

    def stop(self) -> None:
        """From any thread: take no new client, and finish the requests in flight."""
        self._server.should_exit = True
