"""The fitted arrays that scores read, fetched group by group when first needed."""

from collections.abc import Callable

from sircplus.arrays import Tensors


class Statistics:
    """`load` reads a group from a bundle, or fits it. A recipe pays only for the groups it uses."""

    def __init__(self, load: Callable[[str], Tensors]) -> None:
        self.load = load
        self.loaded: dict[str, Tensors] = {}

    def __getitem__(self, group: str) -> Tensors:
        if group not in self.loaded:
            self.loaded[group] = self.load(group)
        return self.loaded[group]
