"""The signals that the service obeys."""

import signal
from collections.abc import Callable


def on_hangup(action: Callable[[], None]) -> None:
    """SIGHUP asks for a reload, on the systems that have it."""
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: action())


def on_stop(action: Callable[[], None]) -> None:
    """SIGTERM and SIGINT ask for a clean stop."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: action())
