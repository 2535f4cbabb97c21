"""How the kernel should treat the threads that decode and classify."""

import os
import sys
from contextlib import suppress


def work_in_background(niceness: int = 0) -> None:
    """Once woken, this thread waits for a core, and does not push another thread off one.

    That would often be the thread that woke it, which still holds the GIL, and so stall them all.
    """
    if sys.platform == "linux":  # elsewhere it would hold for the whole process
        with suppress(OSError):
            os.nice(niceness)
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
