"""A tally of the answers that no stored image stands for, so that an audit can allow for them."""

import secrets
import threading
from pathlib import Path

from sircplus.prediction import Prediction
from sircplus.review.layout import MISSED_PREFIX, Decision, Missed, MissedFile
from sircplus_service.review.files import replace_file

_DAY, _HOUR, _SECOND = len("20240131"), len("20240131T23"), len("20240131T235959")


class MissedAnswers:
    """One file for each day of this process, with an entry for each hour, bundle and decision."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._writer = folder, secrets.token_hex(6)
        self._lock = threading.Lock()
        self._days: dict[str, dict[tuple[str, str, Decision], tuple[str, float]]] = {}
        self._changed: set[str] = set()

    def add(self, answer: Prediction, weight: float) -> None:
        """From any thread."""
        time = str(answer.prediction_id)[:_SECOND]
        key = time[:_HOUR], answer.bundle_id, answer.decision
        with self._lock:
            hours = self._days.setdefault(time[:_DAY], {})
            until, answers = hours.get(key, (time, 0.0))
            hours[key] = max(until, time), answers + weight
            self._changed.add(time[:_DAY])

    def save(self) -> None:
        """What cannot be written now is tried again by the next call."""
        for day in self._changed.copy():
            with self._lock:
                hours = self._days[day].copy()
            entries = [
                Missed(bundle_id=bundle_id, decision=decision, until=until, answers=answers)
                for (_, bundle_id, decision), (until, answers) in hours.items()
            ]
            path = self._folder / f"{MISSED_PREFIX}{day}-{self._writer}"
            replace_file(path, MissedFile.dump_json(entries))
            with self._lock:
                if hours == self._days[day]:
                    self._changed.discard(day)
