"""A Bandit's features. It takes their names from what it is sent, and fits them on its latest lessons."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from banditlib.config import Variant
from banditlib.core.carrying import Revision
from banditlib.core.encoding import Encoding, Side
from banditlib.core.errors import BanditError
from banditlib.core.messages import RECORD_KEYS
from banditlib.formats.table.columns import FEATURE, fold
from banditlib.formats.table.ids import NULLS, without
from banditlib.formats.table.revising import (
    SAMPLE_ROWS,
    Sample,
    adaptable,
    is_refit_due,
    revise,
    rows_needed,
    with_named,
)
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.values import as_text, python_text
from banditlib.learning.restating import SIDES, fixed_sides, refuse_fixed_side
from banditlib.serving.features import Features

_MOST_FEATURES = 1_000
NOT_FEATURES = frozenset((*RECORD_KEYS, "policy", "position"))  # The keys of a record itself.


class GrowingFeatures:
    def __init__(self, variant: Variant, encoding: Encoding, settings: TableSettings) -> None:
        self._variant = variant
        self._settings = settings
        self.begin_with(encoding)

    def begin_with(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self.features = Features.of(encoding)
        self.names = frozenset((*self.features.names, *self.features.candidate_names))
        self._records: deque[Mapping[str, Any]] = deque(maxlen=SAMPLE_ROWS)
        self._awaited = encoding.unfitted_names()
        self._lessons = 0
        self._last_try = 0  # A fit that is due finds nothing while no feature has a value.

    def gain(self, users: Iterable[Any], candidates: Iterable[str]) -> bool:
        """Take these names as features. Say whether any is new."""
        taken = set(map(fold, NOT_FEATURES | self.names))
        named: dict[Side, Iterable[Any]] = {"user": users, "candidate": candidates}
        new = {side: [name for name in map(str, own) if fold(name) not in taken] for side, own in named.items()}
        if self.encoding.dialect or not any(new.values()):
            return False
        if not self._variant.policy.uses_context:
            raise BanditError(f"{self._variant.label} reads no features; the default policy does")
        for side, names in new.items():
            refuse_fixed_side(self._variant, side, names)
        if len(self.names) + sum(map(len, new.values())) > _MOST_FEATURES:
            raise BanditError(f"a Bandit takes at most {_MOST_FEATURES:,} features; send words as one list of tags")
        self.begin_with(with_named(self.encoding, new["user"], new["candidate"]))
        return True

    def revision(self, record: Mapping[str, Any]) -> Revision | None:
        """Before the lesson of this record."""
        if any(record.get(name) is not None for name in self._awaited):
            self._awaited = [name for name in self._awaited if record.get(name) is None]
            self._records.clear()  # They would make the new feature seem rare.
        self._records.append(dict(record))
        self._lessons += 1
        is_due = is_refit_due(self.encoding, self._lessons) and self._lessons >= 2 * self._last_try
        needed = rows_needed(self.encoding)
        if len(self._records) < needed or not (is_due or (self._lessons % needed == 0 and self._has_news())):
            return None
        self._last_try = self._lessons if is_due else self._last_try
        users = {FEATURE + name: _column(own.get(name) for own in self._records) for name in self.features.names}
        candidates = {
            FEATURE + name: _column(value for own in self._records for value in own.get(name) or ())
            for name in self.features.candidate_names
        }
        sample = Sample(len(self._records), users, candidates)
        return revise(self.encoding, sample, self._settings, self._lessons, self._open_sides())

    def _has_news(self) -> bool:
        missed = set(self.features.take_missed())
        return bool(missed and missed & adaptable(self.encoding, self._settings, self._open_sides() - {"item"}))

    def _open_sides(self) -> set[Side]:
        return set(SIDES) - fixed_sides(self._variant)


def _column(values: Iterable[Any]) -> pa.Array:
    return without(as_text(pa.array(map(python_text, values), pa.string())), NULLS)
