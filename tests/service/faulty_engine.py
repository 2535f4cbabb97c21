"""The `sircplus` command with an engine that a test controls through files in $FAULTS.

`hold` keeps inferences waiting, `hold-decodes` decodes, and `hold-large` those of over 96 MB.
`hold-black` keeps inferences of nothing but black images waiting.
`fail` makes every inference raise, and `poison` those with an all-black image. `batches` gets the
size of each batch as it starts, and `decoding` that of each decode.
`workers` gets the number of each worker that starts, and `crash` kills it then.
`broken-PID` makes one worker's inferences raise, and `impatient` shortens a supervisor's waits.
"""

import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

from sircplus import SelectiveClassifier
from sircplus.backends.base import Engine
from sircplus_cli.main import main
from sircplus_service import server, worker
from sircplus_service.inference import health

FAULTS = Path(os.environ["FAULTS"])
real_run, real_decode = Engine.run, SelectiveClassifier.decode


def wait_while(name):
    while (FAULTS / name).exists():
        time.sleep(0.005)


def run(self, pixels):
    with (FAULTS / "batches").open("a") as record:
        print(len(pixels), file=record)
    wait_while("hold")
    if not pixels.any():
        wait_while("hold-black")
    poisoned = (FAULTS / "poison").exists() and any(not image.any() for image in pixels)
    if poisoned or (FAULTS / "fail").exists() or (FAULTS / f"broken-{os.getpid()}").exists():
        raise RuntimeError("injected fault")
    return real_run(self, pixels)


def decode(classifier, data, *, reserve, **options):
    @contextmanager
    def reserve_and_wait(size):
        with reserve(size) as granted:
            with (FAULTS / "decoding").open("a") as record:
                print(size, file=record)
            wait_while("hold-decodes")
            if size > 96 << 20:
                wait_while("hold-large")
            yield granted

    return real_decode(classifier, data, reserve=reserve_and_wait, **options)


def open_backend(device, threads, worker):
    with (FAULTS / "workers").open("a") as record:
        print(worker, file=record)
    if (FAULTS / "crash").exists():
        signal.raise_signal(signal.SIGKILL)
    return real_open_backend(device, threads, worker)


# Also in a worker's process, which imports this file under another name.
real_open_backend, worker.open_backend = worker.open_backend, open_backend
Engine.run, SelectiveClassifier.decode = run, decode

if __name__ == "__main__":
    if (FAULTS / "impatient").exists():
        server._UNWELL_SECONDS, server._SECONDS_TO_EXIT = 6, 0
    # This leaves the request timeout as the bound.
    health._STUCK_BATCH_SECONDS = health._STUCK_DECODE_SECONDS = 0
    main()
