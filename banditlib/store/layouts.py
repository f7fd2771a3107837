"""The fingerprint of a policy's records, which is stored with them.

A record is stored as bare numbers. If the policy's fields change, the same numbers would be read as other fields. So
each commit records the fields' names and shapes in order, and state is refused unless they are the same.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from banditlib.core.errors import BanditError
from banditlib.engine.records import Records
from banditlib.policies.registry import DEFAULT_POLICY
from banditlib.store.schemas import LAYOUTS

Fingerprint = dict[str, str]  # By kind of record, such as {"user": "updates theta[11] gram[11,11]"}.


def fingerprint(records: Records) -> Fingerprint:
    """A field that shards add up is marked with a plus."""
    return {
        "user": _spell(records.user, None),
        "item": _spell(records.item, records.item_sums),
        "shared": _spell(records.shared, records.shared_sums),
    }


def edition_of(stored_policy: Mapping[str, Any]) -> int | None:
    """Which of its two earlier forms the default policy was stored in, if it was. Format version 1 named none."""
    if stored_policy["type"] != DEFAULT_POLICY:
        return None
    edition: int | None = stored_policy.get("edition", None if "memory" in stored_policy else 1)
    return edition


def outdated(stored_settings: Mapping[str, Any]) -> list[str]:
    """The labels of the policies whose state a commit has in an earlier format."""
    return [label for label, own in stored_settings["policies"].items() if edition_of(own)]


def check_layout(root: str, stored_settings: Mapping[str, Any], label: str, records: Records) -> None:
    """A run that has no fingerprints has the layouts of format version 1, and only its records' sizes are checked."""
    if label in outdated(stored_settings):  # Its records are converted as they are read.
        return
    stored = stored_settings.get(LAYOUTS, {}).get(label, {})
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
