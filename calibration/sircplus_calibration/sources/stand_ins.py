"""Harmless stand-ins for the objects that are pickled beside a checkpoint's weights."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np


class _Inert:
    """Keeps what the pickle says of an object, such as a scheduler, and runs none of its code."""

    pickled_as = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


def stand_in(name: str) -> type:
    """A new class each time, since torch keeps them in a set. It fills only plain containers."""
    if re.search(r"(?i)(dict|CfgNode)$", name):
        return type("Inert", (), {"__new__": lambda *_: OrderedDict()})
    if name == "collections.deque":
        return type("Inert", (), {"__new__": lambda *_: []})
    return type("Inert", (_Inert,), {"pickled_as": name})


def plain(value: Any) -> Any:
    """The data in a stand-in: a namespace's attributes, NumPy's values, OmegaConf's content."""
    if not isinstance(value, _Inert):
        return value
    if value.pickled_as.endswith("multiarray.scalar"):
        return next(iter(_numpy_values(*value.arguments)), None)
    if value.pickled_as.endswith("multiarray._reconstruct") and isinstance(value.state, tuple):
        return _numpy_values(*value.state[2::2])
    if value.pickled_as.startswith("omegaconf.") and isinstance(value.state, Mapping):
        return value.state.get("_content", value.state.get("_val"))
    return value.state


def _numpy_values(dtype: Any = None, data: Any = None, *_: object) -> list[Any]:
    if isinstance(data, list):  # an array of objects
        return data
    try:
        code = re.sub(r"^U\d+$", lambda _: f"U{dtype.state[5] // 4}", dtype.arguments[0])
        return list(np.frombuffer(data, code).tolist())
    except (AttributeError, LookupError, TypeError, ValueError):
        return []
