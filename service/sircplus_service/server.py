"""Running the application under uvicorn, in one process or several."""

import errno
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.config import STARTUP_FAILURE

from sircplus.backends.choice import open_backend
from sircplus.bundle.reading import Bundle
from sircplus.errors import SircplusError, UsageError
from sircplus.process import claim_process
from sircplus_service.app import create_app
from sircplus_service.connection import Connection
from sircplus_service.logs import configure_logging
from sircplus_service.metrics import MULTIPROCESS_VARIABLE
from sircplus_service.service import Service
from sircplus_service.settings import Settings
from sircplus_service.supervisor import Supervisor

logger = logging.getLogger(__name__)

# Longer than a load balancer's usual 60, so that it never reuses a connection as we close it.
_KEEP_ALIVE_SECONDS = 75


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in flight."""
    configure_logging(settings.log_level)
    _on_hangup(lambda: None)
    with _bind(settings.host, settings.port) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        if settings.workers == 1:
            server = uvicorn.Server(_config(settings, _build(settings)))
            # uvicorn ends by passing the signal on to the earlier handler: the default would make
            # a clean stop look like a crash.
            for stop in (signal.SIGINT, signal.SIGTERM):
                signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
            logger.info("Serving", extra={"url": url})
            server.run([listener])
            return
        Bundle.open(settings.bundle)  # so that a mistake is reported once, not by every worker
        with tempfile.TemporaryDirectory(prefix="sircplus-metrics-") as folder:
            os.environ[MULTIPROCESS_VARIABLE] = folder
            supervisor = Supervisor(_config(settings, _WorkerFactory(settings)), listener)
            logger.info("Serving", extra={"url": url, "workers": settings.workers})
            supervisor.run()
        if supervisor.failed:
            raise SircplusError("A worker could not start. The log above has the cause.")


def _build(settings: Settings) -> ASGIApp:
    claim_process()
    asked_while_loading = threading.Event()
    _on_hangup(asked_while_loading.set)
    service = Service(settings, open_backend(settings.device, settings.worker_threads))
    _on_hangup(service.deployment.request_reload)
    if asked_while_loading.is_set():
        service.deployment.request_reload()
    return create_app(service)


def _on_hangup(action: Callable[[], None]) -> None:
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: action())


@dataclass(frozen=True)
class _WorkerFactory:
    settings: Settings

    def __call__(self) -> ASGIApp:
        configure_logging(self.settings.log_level)
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        try:
            return _build(self.settings)
        except SircplusError as error:
            logger.error("%s", error)
            sys.exit(STARTUP_FAILURE)


def _stop_with_parent() -> None:
    """A worker that outlived a killed supervisor would keep the port and its memory for good."""
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)


def _config(settings: Settings, app: ASGIApp | _WorkerFactory) -> uvicorn.Config:
    connection: Any = partial(Connection, head_timeout=settings.request_timeout)
    return uvicorn.Config(
        app,
        http=connection,
        factory=isinstance(app, _WorkerFactory),
        workers=settings.workers,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(settings.request_timeout) + 5,
    )


def _bind(host: str, port: int) -> socket.socket:
    """Before the bundle loads, so that a port in use is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(
                f"Port {port} is in use. Stop what uses it, or choose another: --port {port + 1}"
            ) from error
        raise UsageError(
            f"Cannot listen on {host}:{port}: {error}. Check --host and --port."
        ) from error
