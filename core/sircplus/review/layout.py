"""The files of a review folder. Each has one writer, or is replaced whole, so NFS will do."""

import re
import secrets
import time
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import BaseModel, Field, TypeAdapter

from sircplus.bundle.manifest import Manifest
from sircplus.names import ClassName
from sircplus.prediction import Prediction

Decision = Literal["accept", "reject"]

IMAGE_FOLDERS: dict[Decision, str] = {"accept": "accepted", "reject": "rejected"}
REVIEWED, VOLUNTEERED = "labels", "feedback"
BUNDLE_PREFIX, MISSED_PREFIX = ".bundle-", ".missed-"
ONLY_COUNTED = ".only-counted"
# An id names its image's files. The first release gave them 12 random digits.
ID_PATTERN = r"^[0-9]{8}T[0-9]{6}-[0-9a-f]{12,24}$"
is_prediction_id = re.compile(ID_PATTERN).fullmatch


def timestamp(moment: datetime | None = None) -> str:
    """The moment (by default now) in UTC, written as an id begins, so that the two compare."""
    parts = moment.astimezone(UTC).timetuple() if moment else time.gmtime()
    return time.strftime("%Y%m%dT%H%M%S", parts)


def new_prediction_id() -> str:
    """The time, and 96 random bits."""
    return f"{timestamp()}-{secrets.token_hex(12)}"


class Record(Prediction):
    """`accepted/ID.json` or `rejected/ID.json`, beside the image."""

    kept_probability: float | None = Field(None, gt=0, le=1)


class LabelFile(BaseModel):
    """`labels/ID.json` or `feedback/ID.json`. Null means none of the classes."""

    label: ClassName | None


class BundleNote(BaseModel):
    """`.bundle-ID`: what an audit needs to know of a bundle that may be gone by then."""

    classes: tuple[ClassName, ...]
    class_aliases: dict[int, tuple[str, ...]] = {}
    promised_error: float | None

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        """A bundle's note. It promises `--max-error`, or else its measured error's upper bound."""
        rates = (point.expected.accepted_error for point in manifest.operating_points.values())
        promise = max((rate.high for rate in rates if rate), default=None)
        target = manifest.target
        if target.kind == "max_error":
            promise = target.value
        elif target.unknown_share:  # it expects unknown images, which those rates leave out
            promise = max(promise or 0, 1 - target.value)
        return cls(
            classes=manifest.classes, class_aliases=manifest.class_aliases, promised_error=promise
        )


class Missed(BaseModel):
    """About how many answers, in the hour that ends at `until`, no stored image stands for."""

    bundle_id: str
    decision: Decision
    until: str
    answers: float = Field(ge=0)


# `.missed-WRITER`: each process has its own.
MissedFile = TypeAdapter(list[Missed])
