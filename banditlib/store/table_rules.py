"""What a table's protocol and properties ask of a writer. Other programs may change both at any time.

The sections named here are those of Delta's PROTOCOL.md.
"""

import math
import re
from collections.abc import Mapping

from deltalake import DeltaTable

LOG_RETENTION, FILE_RETENTION = "delta.logRetentionDuration", "delta.deletedFileRetentionDuration"
_OUR_RETENTION = "banditlib.retention"  # What we last set those two to. Any other value is the user's.
LEAST_LOG_SECONDS = 60  # So that no reader loses the log while it opens a table.
# Another program may be about to commit a file that it wrote, so such a file is deleted only after this long.
OTHERS_FILE_HOURS = 24

_SECONDS_IN = {"week": 604_800, "day": 86_400, "hour": 3_600, "minute": 60, "second": 1}
_DEFAULT_LOG_SECONDS = 30 * _SECONDS_IN["day"]
# "Writer Version Requirements": versions up to 4 bring these features, and later ones others.
_LAST_KNOWN_WRITER_VERSION, _WRITER_VERSION_WITH_FEATURES = 4, 7
_KNOWN_FEATURES = {"appendOnly", "invariants", "checkConstraints", "changeDataFeed", "generatedColumns"}
_RULES_FOR_VALUES = ("delta.invariants", "delta.generationExpression")


def unsupported_features(table: DeltaTable) -> list[str]:
    """Those that our writer cannot keep. It checks no rows, so it allows rules for values only while there are none."""
    protocol = table.protocol()
    if protocol.min_writer_version == _WRITER_VERSION_WITH_FEATURES:
        found = set(protocol.writer_features or ()) - _KNOWN_FEATURES
    elif protocol.min_writer_version > _LAST_KNOWN_WRITER_VERSION:
        found = {f"writer version {protocol.min_writer_version}"}
    else:
        found = set()
    found |= {name for name in table.metadata().configuration if name.startswith("delta.constraints.")}
    found |= {rule for rule in _RULES_FOR_VALUES if f'"{rule}"' in table.schema().to_json()}
    if table.metadata().partition_columns:
        found.add("partitions")
    return sorted(found)


def is_on(properties: Mapping[str, str], name: str) -> bool:
    return properties.get(name, "").lower() == "true"


def short_retention(properties: Mapping[str, str], keep_seconds: float) -> dict[str, str]:
    """What makes Delta forget a live run's commits and replaced files soon. None once the user has set one."""
    interval = f"interval {max(math.ceil(keep_seconds), LEAST_LOG_SECONDS)} seconds"
    wanted = dict.fromkeys((LOG_RETENTION, FILE_RETENTION, _OUR_RETENTION), interval)
    is_users = _is_users(properties, LOG_RETENTION) or _is_users(properties, FILE_RETENTION)
    return {} if is_users or wanted.items() <= properties.items() else wanted


def file_retention(properties: Mapping[str, str], keep_seconds: float) -> float:
    """For how many seconds a replaced file must stay."""
    if _is_users(properties, FILE_RETENTION):
        return max(keep_seconds, _seconds(properties[FILE_RETENTION]))
    return keep_seconds


def may_trim_log(properties: Mapping[str, str]) -> bool:
    """`deltalake` reads only one spelling of an interval. It takes any other, such as "90 days", for 30 days."""
    if properties.get("delta.enableExpiredLogCleanup", "").lower() == "false":
        return False
    interval = properties.get(LOG_RETENTION, "")
    return bool(re.fullmatch(r"interval \d+ [a-z]+", interval)) or _seconds(interval) <= _DEFAULT_LOG_SECONDS


def _is_users(properties: Mapping[str, str], name: str) -> bool:
    return name in properties and properties[name] != _our_interval(properties)


def _our_interval(properties: Mapping[str, str]) -> str | None:
    """A table without our mark may still have our pair of equal intervals, in seconds."""
    interval = properties.get(LOG_RETENTION, "")
    is_our_pair = re.fullmatch(r"interval \d+ seconds", interval) and interval == properties.get(FILE_RETENTION)
    return properties.get(_OUR_RETENTION, interval if is_our_pair else None)


def _seconds(interval: str) -> float:
    parts = re.findall(rf"([\d.]+)'?\s*({'|'.join(_SECONDS_IN)})", interval.lower())
    return sum(float(count) * _SECONDS_IN[unit] for count, unit in parts)
