"""Which output of the model each label stands for."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.manifest import Manifest
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.errors import UsageError
from sircplus.names import composed
from sircplus_calibration.data.class_list import INDEX, distinct_names, read_class_list
from sircplus_calibration.data.datasets import Dataset, PathLike

_SYNSET = re.compile(r"(n\d{8})[\s,;:]+(.+)")
# Any other hyphen is a sign, as in -1, A- or shift_-2.
_SEPARATOR = re.compile(r"_|(?<=[^ _-])-+(?=[^ _-])|(?<=[ _])-+(?![\d.-])")
_WORDNET_ID = re.compile(r"n\d{8}\b")


@dataclass(frozen=True)
class Classes:
    """Names in output order. `guessed` says that the order is an assumption."""

    names: tuple[str, ...]
    aliases: dict[int, tuple[str, ...]]
    guessed: bool = False

    @classmethod
    def of_bundle(cls, manifest: Manifest) -> Self:
        return cls(manifest.classes, manifest.class_aliases)

    @classmethod
    def from_entries(cls, entries: Sequence[str], *, guessed: bool = False) -> Self:
        """`n01440764 tench, Tinca tinca` is shown as `tench`, and answers to each part."""
        names, aliases = list(map(composed, entries)), {}
        for index, entry in enumerate(names):
            if "\N{REPLACEMENT CHARACTER}" in entry:
                raise UsageError(f"The class name {entry!r} is garbled. Write it in UTF-8.")
            if synset := _SYNSET.fullmatch(entry):
                names[index], *synonyms = (lemma.strip() for lemma in synset[2].split(","))
                aliases[index] = (synset[1], *([synset[2], *synonyms] if synonyms else []))
        return cls(tuple(names), aliases, guessed)

    def counted_from_one(self) -> Self:
        """With aliases by which the label 1 stands for the first output, in the bundle too."""
        aliases = {i: (*self.aliases.get(i, ()), str(i + 1)) for i in range(len(self.names))}
        return replace(self, aliases=aliases)

    def candidates(self, label: str) -> list[int]:
        """The outputs that a label may mean: by exact name, else loosely, else as an index."""
        exact, loose_names, loose_aliases = self._lookups
        wordnet_id = _WORDNET_ID.match(key := _loosely(label))
        found = (
            exact.get(label)
            or loose_names.get(key)
            or loose_aliases.get(wordnet_id[0] if wordnet_id else key)
        )
        if found or not (number := INDEX.fullmatch(label)):
            return found or []
        index = int(number[1])
        if any(map(INDEX.fullmatch, self.names)):  # numbers are names here, not positions
            return exact.get(str(index), [])
        if "1" in self.aliases.get(0, ()):
            return loose_aliases.get(str(index), [])
        return [index] if index < len(self.names) else []

    def index(self, label: str, source: Path) -> int:
        found = self.candidates(label)
        if len(found) == 1:
            return found[0]
        if found:
            raise UsageError(
                f"The label {label!r} in {source} fits several outputs: {found}. Use the output's "
                "number or its WordNet id as the label."
            )
        if label == "-1":
            raise UsageError(
                f"The label -1 in {source} is not one of the model's classes. Leave those images "
                "out, or give them as --outliers or --ood if they are of no class."
            )
        number = _number(label)
        if number == len(self.names) and not any(map(INDEX.fullmatch, self.names)):
            raise UsageError(
                f"The label {label!r} in {source} is past the last output, {number - 1}. If the "
                "labels count from 1, calibrate with a --classes list that does too: each line as "
                "1,NAME."
            )
        known = [*self.names, *(alias for names in self.aliases.values() for alias in names)]
        nearest = difflib.get_close_matches(label, known, n=1, cutoff=0.4)
        hint = f"The nearest is {nearest[0]!r}" if nearest else f"They begin with {known[0]!r}"
        imagenet = any(map(_WORDNET_ID.match, self.aliases.get(0, ())))
        raise UsageError(
            f"The label {label!r} in {source} is not one of the model's classes. {hint}. Rename "
            "the label, or list the classes in output order with --classes."
            + " These classes are ImageNet's: for a fine-tuned model, add --checkpoint."
            * imagenet
        )

    def named(self, dataset: Dataset) -> Dataset:
        """With each integer from Python as that output's name, where names are numbers too."""
        if not (dataset.integers and any(map(INDEX.fullmatch, self.names))):
            return dataset
        outputs = {str(index): name for index, name in enumerate(self.names)}
        labels = dataset.labels or []
        if not {*labels} <= {*outputs}:
            return dataset
        if {*labels} <= {*self.names} and "0" not in self.names:
            raise UsageError(
                f"The integers in `{dataset.source}` may count the model's outputs from 0, or be "
                f"its classes' names, such as {self.names[0]!r}. Give the names as strings."
            )
        return replace(dataset, labels=[outputs[label] for label in labels], integers=False)

    def indices(self, dataset: Dataset) -> Array:
        if dataset.labels is None:
            return np.full(len(dataset.paths), UNLABELLED)
        known = {
            label: self.index(label, dataset.source) for label in dict.fromkeys(dataset.labels)
        }
        return np.array([known[label] for label in dataset.labels])

    @cached_property
    def _lookups(self) -> tuple[dict[str, list[int]], ...]:
        exact: dict[str, list[int]] = {}
        loose_names: dict[str, list[int]] = {}
        loose_aliases: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            exact.setdefault(name, []).append(index)
            loose_names.setdefault(_loosely(name), []).append(index)
            for alias in set(map(_loosely, self.aliases.get(index, ()))):
                loose_aliases.setdefault(alias, []).append(index)
        return exact, loose_names, loose_aliases


def choose_classes(
    count: int,
    given: PathLike | Sequence[str] | None,
    from_model: Sequence[str] | None,
    datasets: Sequence[Dataset],
) -> Classes:
    """Take the classes from `--classes`, else the model, else the first data set that fits."""
    labels = {label for dataset in datasets for label in dataset.class_names}
    if isinstance(given, Sequence) and not isinstance(given, str):
        if len(given) != count:
            raise UsageError(f"{len(given)} classes were given, but the model has {count} outputs.")
        return Classes.from_entries(distinct_names(given, "`classes`"))
    if given is not None:
        used = set(map(_loosely, labels))
        listed = read_class_list(Path(given), count, lambda name: _loosely(name) in used)
        classes = Classes.from_entries(list(listed.values()))
        numbers = set(map(_number, labels)) - {None}
        named_so = any(map(INDEX.fullmatch, classes.names))
        # A list may count from 1 beside labels that are the outputs' numbers.
        from_one = 0 not in listed and 0 not in numbers and not named_so
        return classes.counted_from_one() if from_one else classes

    own = Classes.from_entries(from_model) if from_model else None
    if own and 2 * sum(bool(own.candidates(label)) for label in labels) >= len(labels):
        return own
    for dataset in datasets:
        if len(dataset.class_names) == count and dataset.class_folders:
            return Classes.from_entries(dataset.class_names, guessed=True)
    if own:
        return own
    if all((number := INDEX.fullmatch(label)) and int(number[1]) < count for label in labels):
        return Classes.from_entries([str(index) for index in range(count)], guessed=bool(labels))
    if set(map(_number, labels)) == set(range(1, count + 1)):
        return Classes.from_entries([str(index + 1) for index in range(count)], guessed=True)
    for dataset in datasets:
        if len(dataset.class_names) == count:
            return Classes.from_entries(dataset.class_names, guessed=True)
    found = " and ".join(
        f"{d.source} has {len(d.class_names)} ({', '.join(d.class_names[:3])}, …)"
        for d in datasets
        if d.labels
    )
    raise UsageError(
        f"The model has {count} classes, but {found}, so their order is unknown. If this is the "
        "right data, list all classes in output order, one a line, and pass --classes FILE."
    )


def _number(label: str) -> int | None:
    return int(match[1]) if (match := INDEX.fullmatch(label)) else None


def _loosely(name: str) -> str:
    return " ".join(_SEPARATOR.sub(" ", composed(name)).casefold().split())
