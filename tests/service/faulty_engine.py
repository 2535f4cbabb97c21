"""The `sircplus` command with an engine that a test controls through files in $FAULTS.

`hold` keeps inferences waiting, `hold-decode` decodes, and `hold-large` decodes of over 10 MB.
`fail` makes every inference raise, and `poison` those with an all-black image. `batches` gets the
size of each batch as it starts.
"""

import os
import time
from contextlib import contextmanager
from pathlib import Path

from sircplus.backends.base import Engine
from sircplus_cli.main import main
from sircplus_service.inference import health, predictor

FAULTS = Path(os.environ["FAULTS"])
real_run, real_decode = Engine.run, predictor.decode


def wait_while(name):
    while (FAULTS / name).exists():
        time.sleep(0.005)


def run(self, pixels):
    with (FAULTS / "batches").open("a") as record:
        print(len(pixels), file=record)
    wait_while("hold")
    poisoned = (FAULTS / "poison").exists() and any(not image.any() for image in pixels)
    if poisoned or (FAULTS / "fail").exists():
        raise RuntimeError("injected fault")
    return real_run(self, pixels)


def decode(data, preprocessing, *, reserve, **options):
    @contextmanager
    def reserve_and_wait(size):
        with reserve(size):
            (FAULTS / "decoding").touch()
            wait_while("hold-decode")
            if size > 10_000_000:
                wait_while("hold-large")
            yield

    return real_decode(data, preprocessing, reserve=reserve_and_wait, **options)


if __name__ == "__main__":
    Engine.run, predictor.decode = run, decode
    health._STUCK_SECONDS = 0  # leaves the request timeout as the bound
    main()
