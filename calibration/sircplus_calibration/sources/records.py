"""What a checkpoint says of its own training, wherever the training script put it."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sircplus_calibration.data.class_list import NAME_KEYS, names_in
from sircplus_calibration.sources.pickles import plain
from sircplus_calibration.sources.source import Declared

Value = TypeVar("Value")
Entry = tuple[str, str, Any]  # the keys above a value, its own key, and the value

# Each pattern matches a whole key. The first that is found wins.
_CROP = ("(val|test|eval)_crop_size", "(center_)?crop_size")
_SIDE = ("(val|test|eval)_(img|image|input)_?size", "(img|image|im|input)_?(size|sz)", "resolution")
_RESIZE = ("(val|test|eval)_resize(_size)?", "resize(_size|_to)?")
_LEVEL = "((img|image|pixel|input|data|dataset|norm|normalize|normalization)_)?"
_MEAN, _STD = (f"{_LEVEL}means?",), (f"{_LEVEL}stds?",)
_SCORE = "(val_|valid_|test_|eval_)?(acc|accuracy|acc1|acc_1|top1|top_1|prec1)"
# The accuracy of these very weights comes before that of the best epoch so far.
_ACCURACY = (_SCORE, f"(best|max)_{_SCORE}", f"{_SCORE}_best")
_CLASSES = (*NAME_KEYS, "class2idx|idx2class|class_to_index|vocab")

_NOT_THIS_MODEL = re.compile(r"optim|schedul|teacher|pretrained|default_cfg|history|^loops$")
_STATISTICS = re.compile(r"metric|loss|result|stats|score")
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
_DEEPEST = 6


class Records:
    """Settings in `args`, `hyper_parameters`, a configuration or the top level, by usual names.

    A setting that is recorded in several ways that disagree counts as not recorded.
    """

    def __init__(self, content: object) -> None:
        self._entries = entries = list(_entries(content))
        crop, side = _find(entries, _CROP, _size), _find(entries, _SIDE, _size)
        resize, self._stretches = _find(entries, _RESIZE, _resize) or (None, False)
        self._resize = resize or (side if crop and side != crop else None)
        sides = filter(None, (side, resize if side or self._stretches else None))
        self.size = crop or min(sides, default=None)
        self.classes = _find(entries, _CLASSES, _names)

    def over(self, declared: Declared, *, levels: bool) -> Declared:
        """Lay the records over the published settings; mean and std only with `levels`."""
        entries, size, resize = self._entries, self.size, self._resize
        if size:
            # timm's script records `crop_pct`, and keeps the published crop where that is None.
            keeps_crop = any(key == "crop_pct" for _, key, _ in entries)
            declared = replace(declared, size=size) if keeps_crop else declared.at_size(size)
        fraction = size[0] / resize[0] if size and resize and resize >= size else None
        fit = "squash" if fraction and self._stretches else "crop"
        if fraction := fraction or _find(entries, ("crop_(pct|ratio|fraction)",), _fraction):
            declared = replace(declared, crop_fraction=fraction, fit=fit, keeps_crop=True)
        settings = [entry for entry in entries if not _STATISTICS.search(entry[0])]
        mean, std = unit_levels(_find(settings, _MEAN, numbers), _find(settings, _STD, numbers))
        if levels and mean and std and {len(mean), len(std)} <= {1, declared.channels}:
            declared = replace(declared, mean=mean, std=std)
        transform_input = _find(entries, ("transform_input",), _flag)
        if None not in (transform_input, declared.transform_input):
            declared = replace(declared, transform_input=transform_input)
        interpolation = _find(entries, ("interpolation",), _interpolation) or declared.interpolation
        accuracy = _monitored_accuracy(entries) or _find(entries, _ACCURACY, _accuracy)
        return replace(declared, interpolation=interpolation, accuracy=accuracy)


def numbers(value: Any) -> tuple[float, ...] | None:
    """One to three numbers, from a number, a list or a tensor."""
    value = plain(value)
    if hasattr(value, "numel"):
        value = value.flatten().tolist() if value.numel() <= 3 else None
    found = [plain(part) for part in value] if isinstance(value, list | tuple) else [value]
    if not 1 <= len(found) <= 3 or not all(type(part) in (int, float) for part in found):
        return None
    return tuple(round(float(part), 6) for part in found)


def unit_levels(
    mean: tuple[float, ...] | None, std: tuple[float, ...] | None
) -> tuple[tuple[float, ...] | None, tuple[float, ...] | None]:
    """Scale a mean and deviation to pixels in 0..1. Neither counts without the other."""
    if not (mean and std and all(value > 0 for value in std)):
        return None, None
    scale = 255 if max(*mean, *std) > 1 else 1
    return tuple(v / scale for v in mean), tuple(v / scale for v in std)


def _entries(content: object) -> Iterator[Entry]:
    queue, seen = deque([("", content, 0)]), set()
    while queue:
        above, node, depth = queue.popleft()
        if id(node) in seen or depth > _DEEPEST:
            continue
        seen.add(id(node))
        inner = plain(node)
        if isinstance(inner, Mapping):
            for name, value in inner.items():
                key = re.sub(r"[\s/@-]", "_", str(name).casefold())
                if not _NOT_THIS_MODEL.search(key):
                    yield above, key, plain(value)
                    queue.append((f"{above}/{key}", value, depth + 1))
        elif isinstance(inner, list | tuple):
            queue.extend((above, part, depth + 1) for part in inner[:20])


def _find(
    entries: Sequence[Entry], patterns: Sequence[str], parse: Callable[[Any], Value | None]
) -> Value | None:
    """The one value under the first pattern that has any. Validation's beats training's."""
    for pattern in map(re.compile, patterns):
        parsed = ((above, parse(value)) for above, key, value in entries if pattern.fullmatch(key))
        found = [(above, value) for above, value in parsed if value is not None]
        values = {value for above, value in found if "train" not in above}
        if values := values or {value for _, value in found if parse is not _accuracy}:
            return values.pop() if len(values) == 1 else None
    return None


def _monitored_accuracy(entries: Sequence[Entry]) -> float | None:
    """The score that Lightning or timm monitored, if its name says that it is an accuracy."""
    for above, key, name in entries:
        if key in ("monitor", "eval_metric") and re.search(r"(?i)acc|top_?1", str(name)):
            if re.search(r"(?i)train|(top|acc)[_@]?[2-9]|balanced|macro", str(name)):
                continue
            beside = [entry for entry in entries if entry[0] in (above, "")]
            return _find(beside, ("current_score", "best_model_score", "metric"), _accuracy)
    return None


def _size(value: Any) -> tuple[int, int] | None:
    sides = numbers(value) or ()
    if len(sides) == 3:  # with the channels first or last
        sides = sides[1:] if sides[0] <= 4 else sides[:2]
    if not sides or not all(side.is_integer() and 8 <= side <= 4096 for side in sides):
        return None
    return int(sides[0]), int(sides[-1])


def _resize(value: Any) -> tuple[tuple[int, int], bool] | None:
    """The size, and whether it stretches the picture, as torchvision's does if it has two sides."""
    size = _size(value)
    return size and (size, len(numbers(value) or ()) > 1)


def _fraction(value: Any) -> float | None:
    found = numbers(value) or ()
    return found[0] if len(found) == 1 and 0 < found[0] <= 1 else None


def _accuracy(value: Any) -> float | None:
    found = numbers(value) or ()
    if len(found) != 1 or not 0 < found[0] <= 100:
        return None
    return found[0] / 100 if found[0] > 1 else found[0]


def _interpolation(value: Any) -> str | None:
    return value.lower() if isinstance(value, str) and value.lower() in _INTERPOLATIONS else None


def _flag(value: Any) -> bool | None:
    return value if isinstance(value, bool) else None


def _names(value: Any) -> tuple[str, ...] | None:
    if isinstance(value, Mapping):
        value = {str(plain(key)): plain(part) for key, part in value.items()}
        if "0" in value and 0 not in list(value.values()):  # so the keys are the indices
            value = {
                key: str(name) if isinstance(name, int) else name for key, name in value.items()
            }
    elif isinstance(value, list | tuple):
        value = [plain(part) for part in value]
        if not all(isinstance(part, str) for part in value):
            return None  # numbers here are more likely the labels of a batch
    names = names_in(value)
    return tuple(names) if names and len(set(names)) == len(names) else None
