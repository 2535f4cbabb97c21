"""uvicorn's supervisor of worker processes, with reloads in place and an even spread of clients."""

import logging
import os
import signal
import socket
import sys
import time
from dataclasses import dataclass

import uvicorn
from prometheus_client import multiprocess
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors.multiprocess import Multiprocess, Process

logger = logging.getLogger(__name__)

_WORKER_SECONDS = 60
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5, 300
# From one listener, whichever worker is awake takes a whole pool of connections and keeps them.
# Linux deals them out among several.
_LISTENER_EACH = sys.platform == "linux"


@dataclass
class _Replacement:
    due: float | None = 0  # None once it has been started
    pause: float = _FIRST_RETRY_SECONDS


class Supervisor(Multiprocess):
    """A worker's listener ends with the worker, so no client waits for one that is gone."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        self.failed = False
        self._listener = listener
        self._address, self._family = listener.getsockname(), listener.family
        self._replacements: dict[int, _Replacement] = {}
        if _LISTENER_EACH:
            listener.close()  # it shares its port with no other, and so has shown the port free
        super().__init__(config, [self._new_socket() for _ in range(config.workers)])
        for each in self.sockets:
            each.listen()  # the first clients wait for the bundle to load

    def init_processes(self) -> None:
        self.processes = [self._start(each) for each in self.sockets]

    def handle_hup(self) -> None:
        """uvicorn would restart the workers; each checks and swaps the bundle itself instead."""
        for process in self.processes:
            # The signal would kill a worker that is still starting.
            if process.wait_until_ready(_WORKER_SECONDS, self.should_exit) and process.pid:
                os.kill(process.pid, signal.SIGHUP)
        for replacement in self._replacements.values():
            replacement.due = replacement.due and 0

    def handle_ttin(self) -> None:
        """uvicorn would change the number of workers, among which the cores are divided."""

    handle_ttou = handle_ttin

    def terminate_all(self) -> None:
        self._listener.close()  # else new clients would wait in its backlog, never to be answered
        super().terminate_all()

    def keep_subprocess_alive(self) -> None:
        for index, process in enumerate(self.processes):
            if self.should_exit.is_set():
                return
            replacement = self._replacements.get(index)
            if replacement is None or replacement.due is None:
                if not process.is_alive(_WORKER_SECONDS):
                    self._bury(index, process)
            elif replacement.due <= time.monotonic():
                replacement.due = None
                self.processes[index] = self._start(self._new_socket())

    def _bury(self, index: int, process: Process) -> None:
        process.kill()
        process.join()
        multiprocess.mark_process_dead(process.pid)
        if process.exitcode != STARTUP_FAILURE:
            logger.warning("A worker died", extra={"exit_code": process.exitcode})
            self._replacements[index] = _Replacement()
        elif index in self._replacements and any(
            other.is_ready(_WORKER_SECONDS) for other in self.processes
        ):
            # The others still hold a good bundle, whatever is on the disk now.
            pause = self._replacements[index].pause
            logger.error("A worker could not be replaced. The next try is in %g seconds.", pause)
            self._replacements[index] = _Replacement(
                time.monotonic() + pause, min(2 * pause, _LONGEST_RETRY_SECONDS)
            )
        else:
            self.failed = True
            self.should_exit.set()

    def _start(self, own: socket.socket) -> Process:
        with own:
            process = Process(self.config, [own])
            process.start()
        # While we hold the worker's end too, a ping that it dies under waits out its timeout.
        process.child_conn.close()
        return process

    def _new_socket(self) -> socket.socket:
        """It is dealt no client until its worker is ready and listens."""
        if not _LISTENER_EACH:
            return self._listener.dup()
        own = socket.socket(self._family)
        own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if self._family == socket.AF_INET6:  # as `socket.create_server` does for a lone worker
            own.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        own.bind(self._address)
        return own
