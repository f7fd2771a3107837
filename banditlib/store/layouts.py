"""The fingerprint of a policy's records, which is stored with them.

A record is stored as bare numbers. If the policy's fields change, the same numbers would be read as other fields. So
each commit records the fields' names and shapes in order, and state is refused unless they are the same.
"""

import itertools

import numpy as np

from banditlib.core.errors import BanditError
from banditlib.core.markers import Fingerprint, ProgressMarker
from banditlib.learning.records import Records
from banditlib.store.migrate.markers import outdated


def fingerprint(records: Records) -> Fingerprint:
    """A field that shards add up is marked with a plus."""
    return {
        "user": _spell(records.user, None),
        "item": _spell(records.item, records.item_sums),
        "shared": _spell(records.shared, records.shared_sums),
    }


def check_layout(root: str, marker: ProgressMarker, label: str, records: Records) -> None:
    """Where the marker has no fingerprint, only the records' sizes can be checked."""
    if label in outdated(marker.settings):  # Its records are converted as they are read.
        return
    stored = marker.layouts.get(label, {})
    for kind, fields in fingerprint(records).items():
        pairs = itertools.zip_longest(stored.get(kind, fields).split(), fields.split(), fillvalue="nothing")
        for old, new in pairs:
            if old != new:
                raise _misfit(label, f": a {kind} record of {root} has {old} where the policy now has {new}")


def check_size(label: str, record_type: np.dtype, stored: bytes, count: int = 1) -> None:
    """Refuse `count` stored records whose size is not the policy's."""
    if len(stored) != count * record_type.itemsize:
        raise _misfit(label, "")


def _misfit(label: str, detail: str) -> BanditError:
    return BanditError(
        f"the stored state of {label} does not fit this version of the policy{detail}; "
        "use the version that stored it, or learn again"
    )


def _spell(record_type: np.dtype, sums: np.ndarray | None) -> str:
    words = []
    for name, (field, offset, *_) in (record_type.fields or {}).items():
        shape = f"[{','.join(map(str, field.shape))}]" if field.shape else ""
        is_sum = sums is not None and field.itemsize > 0 and sums[offset // 8]
        words.append(f"{'+' if is_sum else ''}{name}{shape}")
    return " ".join(words)
