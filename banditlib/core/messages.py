"""A live impression or reward: the keys of a decision's record, and its columns before and after it is parsed."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import pyarrow as pa

from banditlib.core.columns import schema_of
from banditlib.core.errors import BanditError
from banditlib.core.extras import CODED_LISTS, UNPINNED

# The keys of a decision in an A/B test. The unit is a hash that stands for the user.
AB_TEST, ARM, AB_UNIT = "ab_test", "arm", "ab_unit"
# Those of a decision among all of a model's items, which has no `candidates`.
CATALOGUE_DIGEST, CATALOGUE_EXCLUDED = "catalogue_digest", "catalogue_excluded"
SERVED_KEYS = (AB_TEST, ARM, AB_UNIT, CATALOGUE_DIGEST, CATALOGUE_EXCLUDED)
CANDIDATE_FEATURES = "candidate_features"  # The names of the record's keys that describe candidates.
NEVER_SHOWN_KEY = "never_shown"  # True in a message of the rewards' stream that withdraws a decision.
# All that a record may have besides its policy and the visitor's features.
RECORD_KEYS = (
    "event_id",
    "timestamp",
    "user_id",
    "item_id",
    "candidates",
    "propensity",
    "reward",
    "model_version",
    CANDIDATE_FEATURES,
    NEVER_SHOWN_KEY,
    UNPINNED,
    *SERVED_KEYS,
)
# `learn` would take a feature of such a name for the decision's candidates, or for its A/B test.
KEYS_OF_POOL_AND_TEST = frozenset(("candidates", CATALOGUE_DIGEST, CATALOGUE_EXCLUDED, AB_UNIT))

CANDIDATE_IDS = ("id", "item_id")  # The key of the id, in a candidate that is an object.

CONTROL, RANDOM = "control", "random"  # The arms that need no model.

# A service names its files so, and leaves a file in their folder that holds the folder's real path.
SERVICE_FILE = r"/[0-9]{19}-[0-9a-f]{12}\.jsonl$"
SERVICE_MARK = ".written-by-a-service"

FUTURE_SECONDS = 300  # How far a producer's clock may run ahead of the driver's, at most.

UNIT_BYTES = 8
_SHARE_DIGITS = 6

NO_ITEM = "-"  # The item of a reward that names none.

# What a source gives. A row is one message, or a whole file if `line` is null. A file comes as its bytes, or as a path.
PAYLOADS = pa.schema(
    {
        "is_reward": pa.bool_(),
        "file": pa.string(),
        "line": pa.int64(),
        "payload": pa.binary(),
        "arrived": pa.int64(),
        "local_path": pa.string(),  # Other sources than local files leave out the last three columns.
        "first_byte": pa.int64(),  # These two are null unless a file is shared among tasks.
        "stop_byte": pa.int64(),
    }
)


def catalogue_digest(sorted_ids: Sequence[str]) -> str:
    return hashlib.blake2b("\0".join(sorted_ids).encode(), digest_size=8).hexdigest()


class ABTest(NamedTuple):
    """As text it stands in each record, so a report needs nothing but the log."""

    name: str
    shares: dict[str, float]  # By arm. The others are compared with the first.

    @classmethod
    def of(cls, name: str, weights: Mapping[str, float]) -> Self:
        if not name or ": " in name:
            raise BanditError(f"the name of an A/B test cannot be empty or hold ': ', as {name!r} does")
        if len(weights) < 2:
            raise BanditError("an A/B test needs at least two arms")
        for arm, weight in weights.items():
            if not arm or "; " in arm:
                raise BanditError(f"the name of an arm cannot be empty or hold '; ', as {arm!r} does")
            if not isinstance(weight, int | float) or not 0 < weight < math.inf:
                raise BanditError(f"the share of the arm {arm} must be a number above 0, not {weight!r}")
        total = sum(weights.values())
        return cls(name, {arm: weight / total for arm, weight in weights.items()})

    @classmethod
    def parse(cls, text: str) -> Self | None:
        name, _, arms = text.partition(": ")
        parts = [arm.rpartition("=") for arm in arms.split("; ")]
        try:
            return cls.of(name, {arm: float(share) for arm, _, share in parts})
        except (BanditError, ValueError):
            return None

    def __str__(self) -> str:
        arms = "; ".join(f"{arm}={share:.{_SHARE_DIGITS}g}" for arm, share in self.shares.items())
        return f"{self.name}: {arms}"


def unit_of(test_name: str, user_id: str) -> bytes:
    """What stands for a user in an A/B test. It is the same in every process."""
    return hashlib.blake2b(f"{test_name}: {user_id}".encode(), digest_size=UNIT_BYTES).digest()


def pinned_version(arm: str) -> tuple[str, int | None]:
    """The label and the segment in `label@segment`."""
    label, at, segment = arm.rpartition("@")
    return (label, int(segment)) if at and segment.isdecimal() else (arm, None)


_STORED = schema_of("messages")
HELD = _STORED.set(_STORED.get_field_index("candidates"), pa.field("candidates", CODED_LISTS))  # As tasks hold them.
PARSED = HELD.remove(0)  # It has no segment yet.

ID_BUCKET = "id_bucket"
ID_BUCKETS = 2**12

# What only an impression that falls due needs. A message that `is_learnt` is stored without it.
BULK = (
    "candidates",
    "features",
    "kept",
    "position",
    UNPINNED,
    AB_TEST,
    ARM,
    AB_UNIT,
    CATALOGUE_DIGEST,
    CATALOGUE_EXCLUDED,
)

# A row is a message; or a reject, if it has a `reason`; or a note for the driver on one `lane` of a source.
_REMARKS = [pa.field(name, pa.string()) for name in ("reason", "detail", "text", "lane")]
PARSER_OUTPUT = pa.schema([*PARSED, *_REMARKS])
UNCODED_OUTPUT = pa.schema([*_STORED.remove(0), *_REMARKS])  # Spark takes no dictionaries.
