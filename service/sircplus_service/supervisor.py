"""uvicorn's supervisor of worker processes, with reloads in place and an even spread of clients."""

import os
import signal
import socket
import sys

import uvicorn
from prometheus_client import multiprocess
from uvicorn.supervisors.multiprocess import Multiprocess, Process

WORKER_SECONDS = 60


class Supervisor(Multiprocess):
    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config, _spread(listener, config.workers))

    def init_processes(self) -> None:
        """A worker that replaces a dead one gets every listener, and so the dead one's too."""
        for index in range(self.processes_num):
            self.processes.append(Process(self.config, [self.sockets[index % len(self.sockets)]]))
            self.processes[-1].start()

    def handle_hup(self) -> None:
        """uvicorn would restart the workers; each checks and swaps the bundle itself instead."""
        for process in self.processes:
            # The signal would kill a worker that is still starting.
            if process.wait_until_ready(WORKER_SECONDS, self.should_exit) and process.pid:
                os.kill(process.pid, signal.SIGHUP)

    def terminate_all(self) -> None:
        for listener in self.sockets:
            listener.close()  # else new clients would wait in its backlog, never to be answered
        super().terminate_all()

    def keep_subprocess_alive(self) -> None:
        for process in self.processes:
            # While we hold the worker's end too, a ping that it dies under waits out its timeout.
            process.child_conn.close()
        before = {process.pid for process in self.processes}
        super().keep_subprocess_alive()
        for pid in before - {process.pid for process in self.processes}:
            multiprocess.mark_process_dead(pid)


def _spread(listener: socket.socket, count: int) -> list[socket.socket]:
    """From one listener, whichever worker is awake takes a whole pool of connections and keeps
    them. Linux deals them out among several."""
    if sys.platform != "linux":
        return [listener]
    # Only now, so that a port which another service shares in this way counted as in use.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    address, family = listener.getsockname(), listener.family
    others = (
        socket.create_server(address, family=family, reuse_port=True) for _ in range(1, count)
    )
    return [listener, *others]
