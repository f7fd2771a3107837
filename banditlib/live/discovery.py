"""Taking up the features that a service's clients send, though no setting names them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from banditlib.core.encoding import Encoding, Side
from banditlib.core.notices import Code, Notice
from banditlib.formats.table.columns import fold
from banditlib.formats.table.settings import TableSettings
from banditlib.store.history import LogHistory

LEAST_SIGHTINGS = 20  # So a slip in a few requests makes no feature.
_MOST_FEATURES: dict[Side, int] = {"user": 40, "candidate": 8}
_PLAIN_NAME = re.compile(r"[\w -]{1,60}")


class Discovery:
    """The markers' notices say what was taken up and what was seen, so a restart changes nothing."""

    def __init__(self, history: LogHistory, sides: Collection[Side]) -> None:
        """It takes features only for these `sides`."""
        self._sides = [side for side in _MOST_FEATURES if side in sides]
        self._sightings: Counter[tuple[str, str]] = Counter()
        self._taken = _stored(history, Code.NEW_FEATURE)
        self._unsaved: list[Notice] = []
        self.follow(_stored(history, Code.UNUSED_FEATURE) if self._sides else ())

    def follow(self, notices: Iterable[Notice]) -> None:
        """Take note of a segment's."""
        self._sightings.update(self._sighted(notices))

    def take_from(self, notices: Collection[Notice], encoding: Encoding) -> bool:
        """Whether these, of a micro-batch that is not stored yet, bring any further feature."""
        before = len(self._taken)
        names = {side: {fold(one.name) for one in encoding.columns_of(side)} for side in _MOST_FEATURES}
        for side in self._sides:
            for (own_side, name), count in sorted(self._sighted(notices).items()):
                is_new = own_side == side and not any(fold(name) in known for known in names.values())
                is_common = count + self._sightings[side, name] >= LEAST_SIGHTINGS
                if is_new and is_common and len(names[side]) < _MOST_FEATURES[side]:
                    names[side].add(fold(name))
                    self._taken.append(Notice.of(Code.NEW_FEATURE, name, side=side))
        self._unsaved += self._taken[before:]
        return len(self._taken) > before

    def take_unsaved(self) -> list[Notice]:
        notices, self._unsaved = self._unsaved, []
        return notices

    def added_to(self, table: TableSettings) -> TableSettings:
        """In order of name, as the notices of a stored segment are."""
        names = {}
        for side in self._sides:
            given = getattr(table, f"{side}_features")
            taken = {one.subject for one in self._taken if one.facts["side"] == side}
            names[f"{side}_features"] = (*given, *sorted(taken.difference(given)))
        return table.model_copy(update=names)

    def _sighted(self, notices: Iterable[Notice]) -> Counter[tuple[str, str]]:
        sighted: Counter[tuple[str, str]] = Counter()
        for notice in notices if self._sides else ():
            if notice.code == Code.UNUSED_FEATURE and notice.data and _PLAIN_NAME.fullmatch(notice.subject):
                sighted[notice.facts["side"], notice.subject] += notice.events
        return sighted


def _stored(history: LogHistory, code: Code) -> list[Notice]:
    return [Notice(**row) for row in history.noticed(code).select(Notice._fields).to_pylist()]
