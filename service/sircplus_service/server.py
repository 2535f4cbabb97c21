"""Listening on the port, and serving it from one process or from several that it supervises."""

import errno
import logging
import multiprocessing
import os
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any

from prometheus_client import multiprocess

from sircplus.bundle.reading import Bundle
from sircplus.errors import SircplusError, UsageError
from sircplus_service.memory import Ledger
from sircplus_service.observability.logs import configure_logging
from sircplus_service.observability.metrics import MULTIPROCESS_VARIABLE
from sircplus_service.settings import Settings
from sircplus_service.signals import on_hangup, on_stop

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
# A probe of the port reaches one worker at random, so no orchestrator notices one that is unwell.
_UNWELL_SECONDS = 60
_SECONDS_TO_EXIT = 10  # after the last request's time is up
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5, 300
# From one listener, whichever worker is awake takes a whole pool of connections and keeps them.
# Linux deals them out among several.
_LISTENER_EACH = sys.platform == "linux"


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in flight."""
    configure_logging(settings.log_level)
    with _bind(settings.host, settings.port) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        if settings.worker_count == 1:
            from sircplus_service.worker import Worker  # a supervisor needs no web framework

            run = Worker(settings, listener).run
        else:
            Bundle.open(settings.bundle)  # so that a mistake is reported once, not by every worker
            run = Supervisor(settings, listener).run
        logger.info("Serving", extra={"url": url, "workers": settings.worker_count})
        run()


def _bind(host: str, port: int) -> socket.socket:
    """Listen on the port. It comes before the bundle loads, so that a mistake shows at once."""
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


class _Child:
    """A worker's process. Its pipe carries reloads there, and once it serves, its health back."""

    def __init__(
        self, settings: Settings, listener: socket.socket, number: int, ledger: Ledger
    ) -> None:
        spawning = multiprocessing.get_context("spawn")  # neither threads nor CUDA survive a fork
        self.pipe, theirs = spawning.Pipe()
        arguments = (settings, listener, number, ledger, theirs)
        self.process = spawning.Process(target=_work, args=arguments)
        self.has_served, self._checks_passed, self._unwell_seconds = False, 0, 0.0
        with listener, theirs:  # its listener ends with it, so no client waits for one that is gone
            self.process.start()

    def is_well(self) -> bool:
        """Whether it is alive and healthy. Counts ticks, as a paused container's clock runs on."""
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                self.has_served, passed = True, self.pipe.recv()
                if passed > self._checks_passed:
                    self._checks_passed, self._unwell_seconds = passed, 0
        self._unwell_seconds += _TICK_SECONDS * self.has_served
        return self.process.is_alive() and self._unwell_seconds < _UNWELL_SECONDS


class Supervisor:
    """Keeps the workers running. A replacement takes its predecessor's number, and so device."""

    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._settings, self._listener = settings, listener
        self._address, self._family = listener.getsockname(), listener.family
        self._children: dict[int, _Child] = {}
        self._ledger = Ledger.shared_by(settings.worker_count)
        self._due: dict[int, float] = {}  # when to start each missing worker
        self._pauses: dict[int, float] = {}  # what a failed start of each replacement will cost
        self._stopping, self._reloading = threading.Event(), threading.Event()
        on_stop(self._stopping.set)
        on_hangup(self._reloading.set)
        if _LISTENER_EACH:
            listener.close()  # it shares its port with no other, and so has shown the port free
        self._first_listeners = [self._new_socket() for _ in range(settings.worker_count)]
        for each in self._first_listeners:
            each.listen()  # the first clients wait for the bundle to load

    def run(self) -> None:
        """Run until a signal comes, or a worker cannot start and no other could serve instead."""
        with tempfile.TemporaryDirectory(prefix="sircplus-metrics-") as folder:
            os.environ[MULTIPROCESS_VARIABLE] = folder
            try:
                for number, listener in enumerate(self._first_listeners):
                    self._children[number] = _Child(self._settings, listener, number, self._ledger)
                while not self._stopping.is_set():
                    self._supervise()
                    time.sleep(_TICK_SECONDS)
            finally:
                self._listener.close()  # else new clients would wait in its backlog for good
                for child in self._children.values():
                    child.process.terminate()
                deadline = time.monotonic() + self._settings.request_timeout + _SECONDS_TO_EXIT
                for child in self._children.values():
                    child.process.join(max(0, deadline - time.monotonic()))
                    child.process.kill()  # if it is frozen

    def _supervise(self) -> None:
        if self._reloading.is_set():
            self._reloading.clear()
            self._due = dict.fromkeys(self._due, 0)
            for child in self._children.values():
                with suppress(OSError):  # it has just died
                    child.pipe.send("reload")
        for number in [number for number, child in self._children.items() if not child.is_well()]:
            self._replace_later(number)
        for number in [number for number, due in self._due.items() if due <= time.monotonic()]:
            del self._due[number]
            self._children[number] = _Child(
                self._settings, self._new_socket(), number, self._ledger
            )

    def _replace_later(self, number: int) -> None:
        child = self._children.pop(number)
        fate = "was unwell for a minute, and is killed" if child.process.is_alive() else "died"
        child.process.kill()
        child.process.join()
        self._ledger.write_off(number)
        multiprocess.mark_process_dead(child.process.pid)
        fields = {"worker": number, "exit_code": child.process.exitcode}
        if child.has_served:
            logger.warning("A worker %s", fate, extra=fields)
            self._due[number], self._pauses[number] = 0, _FIRST_RETRY_SECONDS
        elif number in self._pauses and any(other.has_served for other in self._children.values()):
            # The others still hold a good bundle, whatever is on the disk now.
            pause = self._pauses[number]
            logger.error(
                "A worker could not be replaced. The next try is in %g seconds.",
                pause,
                extra=fields,
            )
            self._due[number] = time.monotonic() + pause
            self._pauses[number] = min(2 * pause, _LONGEST_RETRY_SECONDS)
        elif not self._stopping.is_set():
            raise SircplusError(
                f"A worker could not start, and ended with exit code {child.process.exitcode}. "
                "The log above has the cause; -9 usually means too little memory."
            )

    def _new_socket(self) -> socket.socket:
        """A socket for one worker. It gets no client until that worker is ready and listens."""
        if not _LISTENER_EACH:
            return self._listener.dup()
        own = socket.socket(self._family)
        own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if self._family == socket.AF_INET6:  # as `socket.create_server` does for a lone worker
            own.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        own.bind(self._address)
        return own


def _work(
    settings: Settings, listener: socket.socket, number: int, ledger: Ledger, pipe: Any
) -> None:
    """What a child process runs."""
    on_hangup(lambda: None)
    configure_logging(settings.log_level)
    from sircplus_service.worker import Worker

    try:
        worker = Worker(settings, listener, number, ledger)
    except Exception as error:
        logger.error("%s", error, exc_info=not isinstance(error, SircplusError))
        sys.exit(1)

    def follow_supervisor() -> None:
        with suppress(EOFError, OSError):
            while True:
                pipe.send(worker.health.checks_passed)
                if pipe.poll(1) and pipe.recv():
                    worker.reload()
        worker.stop()  # one that outlived a killed supervisor would keep the port for good

    threading.Thread(target=follow_supervisor, daemon=True).start()
    worker.run()
