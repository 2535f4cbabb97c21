"""A Ray cluster on this machine alone. The only file that touches Ray's internals.

Ray has no option for two things that `--ray-address local` promises:

- On Linux it listens on every interface, and runs the code of whoever connects. A private
  switch, meant for laptops, keeps it on loopback.
- Without the dashboard, that process is still started to gather usage statistics, and it asks
  the clouds' metadata addresses where it runs even when reporting is off.

What those internals do can change with any release, so only tested releases are started.
"""

import ipaddress
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import ray

from sircplus.errors import UsageError
from sircplus.process import available_cores

TESTED_RELEASE = "2.61"
_LOOPBACK_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@contextmanager
def confined() -> Iterator[dict[str, Any]]:
    """Yields the options for `ray.init`, to be called inside. Raises if Ray cannot be confined."""
    if not ray.__version__.startswith(f"{TESTED_RELEASE}."):
        raise _refusal(f"this is Ray {ray.__version__}")
    with ExitStack() as undo:
        try:
            _replace(undo, import_module("ray._private.ray_constants"), "ENABLE_RAY_CLUSTER", False)
            node = import_module("ray._private.node").Node
            _replace(undo, node, "start_api_server", lambda *_, **__: None)
        except (ImportError, AttributeError) as error:
            raise _refusal(str(error)) from error
        if not ipaddress.ip_address(address := ray.util.get_node_ip_address()).is_loopback:
            raise _refusal(f"it would listen on {address}")
        if _LOOPBACK_VARIABLE in os.environ:
            undo.callback(os.environ.update, {_LOOPBACK_VARIABLE: os.environ[_LOOPBACK_VARIABLE]})
        undo.callback(os.environ.pop, _LOOPBACK_VARIABLE)
        os.environ[_LOOPBACK_VARIABLE] = "0"  # the same switch, for the processes that it starts
        # Where it finds a TPU, it asks the metadata address which kind that is.
        yield {"num_cpus": available_cores(), "include_dashboard": False, "resources": {"TPU": 0}}


def _replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _refusal(cause: str) -> UsageError:
    return UsageError(
        f"Ray was not started: it cannot be kept on loopback and away from metadata addresses "
        f"({cause}). Install ray=={TESTED_RELEASE}.*, or give the address of a cluster of your own."
    )
