"""Loading any `torch.save` file through PyTorch's safe loader.

That loader knows only pickle protocol 2, and refuses the objects that scripts save beside their
weights. So the opcodes are translated without being run, and those objects get inert stand-ins.
"""

import io
import pickle
import pickletools
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

_PROTOCOL_2 = pickle.PROTO + b"\x02"
# Before PyTorch 1.6: a magic number, a version, the system, the content and the storages' keys.
_OLD_PICKLES, _OLD_CONTENT = 5, 3
_REPLACED = {
    "PROTO": _PROTOCOL_2,
    "FRAME": b"",
    "EMPTY_SET": pickle.EMPTY_LIST,
    "ADDITEMS": pickle.APPENDS,
    "FROZENSET": pickle.TUPLE,
}


def load_safely(path: Path) -> Any:
    """The file's content, in which `plain` gives the data of any stand-in."""
    file, foreign = _loadable(path)
    stand_ins: list[Any] = [(_stand_in(name), name) for name in foreign]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(file, map_location="cpu", weights_only=True)


def _loadable(path: Path) -> tuple[Path | IO[bytes], list[str]]:
    """The file in protocol 2, and the classes and functions in it that PyTorch does not allow."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            if file.peek(2).startswith(b"PK"):
                return path, []  # cut short, as PyTorch will say
            pickles = [_in_protocol_2(file) for _ in range(_OLD_PICKLES)]
            old = io.BytesIO(b"".join([*pickles, file.read()]))
        return old, _foreign(_zipped({"a/data.pkl": pickles[_OLD_CONTENT], "a/version": b"3"}))
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        main = next(name for name in names if name.endswith("/data.pkl"))
        if (content := archive.read(main)).startswith(_PROTOCOL_2):
            return path, _foreign(path)
        parts = {name: archive.read(name) for name in names}
    rewritten = _zipped(parts | {main: _in_protocol_2(io.BytesIO(content))})
    foreign = _foreign(rewritten)
    rewritten.seek(0)
    return rewritten, foreign


def _foreign(archive: Path | IO[bytes]) -> list[str]:
    return torch.serialization.get_unsafe_globals_in_checkpoint(archive)


def _zipped(parts: dict[str, bytes]) -> IO[bytes]:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    file.seek(0)
    return file


def _in_protocol_2(file: IO[bytes]) -> bytes:
    """The next pickle of the file. Text is written out wherever it is used, and never memoized."""
    start, opcodes = file.tell(), list(pickletools.genops(file))
    end = file.tell()
    file.seek(start)
    written: list[bytes | str] = []
    memo: list[str | None] = []
    ends = [*(position or 0 for _, _, position in opcodes[1:]), end]
    for (opcode, argument, _), stop in zip(opcodes, ends, strict=True):
        original, name = file.read(stop - file.tell()), opcode.name
        if name.endswith("BINUNICODE"):
            written.append(str(argument))
        elif name == "MEMOIZE":
            memo.append(written[-1] if isinstance(written[-1], str) else None)
            if memo[-1] is None:
                written.append(pickle.LONG_BINPUT + struct.pack("<I", len(memo) - 1))
        elif name.endswith("BINGET") and memo and (text := memo[int(argument or 0)]) is not None:
            written.append(text)
        elif name == "STACK_GLOBAL":
            written[-2:] = [
                pickle.GLOBAL + "".join(f"{part!s}\n" for part in written[-2:]).encode()
            ]
        elif isinstance(argument, bytes | bytearray):
            encode = pickle.GLOBAL + b"_codecs\nencode\n"
            written += [encode, argument.decode("latin1"), "latin1", pickle.TUPLE2 + pickle.REDUCE]
        elif replacement := _REPLACED.get(name, original):
            written.append(replacement)
    return b"".join(_text(part) if isinstance(part, str) else part for part in written)


def _text(text: str) -> bytes:
    encoded = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


class _Inert:
    """Keeps what the pickle says of an object, such as a scheduler, and runs none of its code."""

    pickled_as = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


def _stand_in(name: str) -> type:
    """A harmless class to unpickle `name` as. Each is new, since torch keeps them in a set."""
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
