"""The columns of every stored table, in order. `make docs` copies their meanings into docs/reference/tables.md.

A table gains a new column with its next commit. Earlier rows have null there, so readers must give null a meaning.
"""

import pyarrow as pa

Columns = dict[str, tuple[pa.DataType, str]]  # By name: the type and the meaning.

# What is summed over the events that two policies both matched.
PAIR_SUMS = ("weight2", "weight2_reward", "weight2_reward2")

_TEXT, _COUNT, _NUMBER, _BYTES, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.binary(), pa.bool_()
_TIME, _VECTOR, _TEXTS = pa.timestamp("us", "UTC"), pa.list_(_NUMBER), pa.list_(_TEXT)


def _list_of(**fields: pa.DataType) -> pa.DataType:
    return pa.list_(pa.struct(fields))


def _moments(name: str, over: str) -> Columns:
    sums = {"": "Σw", "_reward": "Σwr", "_reward2": "Σwr²", "2": "Σw²", "2_reward": "Σw²r", "2_reward2": "Σw²r²"}
    return {name + ending: (_NUMBER, f"{formula} over {over}") for ending, formula in sums.items()}


_SEGMENT: Columns = {"segment": (_COUNT, "The segment that the row belongs to")}
_POLICY: Columns = {"policy": (_TEXT, "The policy's label, such as `hlinucb` or `hlinucb[alpha_user=0.1,seed=2]`")}
_PAIR_FIELDS = dict.fromkeys(PAIR_SUMS, _NUMBER)

_EVENT_SUMS: Columns = {
    "events": (_COUNT, "Events evaluated"),
    "logged_reward": (_NUMBER, "Σr over them"),
    "logged_reward2": (_NUMBER, "Σr² over them"),
    "matched": (_COUNT, "The number of matches"),
    "clicks": (_NUMBER, "Σr over matches"),
}
_MATCH_SUMS = _moments("match_weight", "matches, with w = 1/ρ")
_SUMS: Columns = {
    "max_weight": (_NUMBER, "The largest π/ρ"),
    **_EVENT_SUMS,
    "regret": (_NUMBER, "Always 0. Only simulations know the best payoff, and they store no metrics"),
    **_MATCH_SUMS,
    **_moments("weight", "all events, with w = π/ρ"),
    "kept": (_COUNT, "Matches that [rejection sampling](estimates.md#estimators) kept"),
    "kept_reward": (_NUMBER, "Σr over those"),
    "kept_reward2": (_NUMBER, "Σr² over those"),
    "robust": (_NUMBER, "ΣY of the doubly robust term Y; 0 when it is not computed"),
    "robust2": (_NUMBER, "ΣY²"),
    "robust_reward": (_NUMBER, "ΣYr"),
    "event_weight": (_NUMBER, "How many events they stand for. All sums of r count each row so many times"),
}

# What `progress` copies from `segments`, so that a run can be reported without its log.
MARKER: Columns = _SEGMENT | {
    "format_version": (_COUNT, "The [version](../architecture.md#what-later-releases-must-keep) of the row's format"),
    "name": (_TEXT, "The segment's file or files"),
    "events": (_COUNT, "Lines accepted"),
    "rejected": (_COUNT, "Lines not accepted, duplicates included"),
    "logged_reward": (_NUMBER, "The sum of the rewards, and of what late ones add"),
    "first_time": (_TIME, "The earliest event"),
    "last_time": (_TIME, "The latest event"),
    "min_propensity": (_NUMBER, "The smallest propensity, over its row's weight if it has one"),
    "max_propensity": (_NUMBER, "The largest"),
    "checksum": (_COUNT, "Of the events and their items' features. It shows the same input under another name"),
    "notices": (_list_of(code=_TEXT, subject=_TEXT, events=_COUNT, data=_TEXT), "The [notices](#notices)"),
    "encoding": (_TEXT, "JSON, in segment 0 and where it [changes](features.md): how input becomes users and features"),
    "rollback_to": (_COUNT, "If the segment is a [rollback](undo.md), the segment that it goes back to"),
    "late_rewards": (_COUNT, "Earlier events whose reward it [amends](live.md#late-rewards)"),
    "reward_flow": (_TEXT, "JSON, from `learn` with two streams: the counts and delays of all rewards so far"),
    "min_reward": (_NUMBER, "The lowest reward"),
    "checked": (_COUNT, "Events whose propensities were [checked](estimates.md#propensities)"),
    "event_weight": (_NUMBER, "How many events the lines of a [sampled log](formats.md#sampled-logs) stand for"),
    "erased": (_COUNT, "Further events that it had, before their users were [erased](erasing.md)"),
}

TABLES: dict[str, Columns] = {
    "segments": {
        **MARKER,
        "files": (
            _list_of(name=_TEXT, size=_COUNT, modified=_COUNT, checksum=_COUNT, first_time=_COUNT, last_time=_COUNT),
            "The files that were read. `checksum` is that of a live file's messages without an event id, or of a "
            "folder's rows, whose times follow",
        ),
        "settings": (_TEXT, "JSON, in segment 0: the settings that the input was read with"),
        "profile": (_TEXT, "JSON: the values that [slices](slices.md) began to track, and how much positions are seen"),
        "items": (_COUNT, "How many rows the segment added to `items`"),
        "stream": (_TEXT, "JSON, from `learn`: the micro-batch, the clock, and the position in each source"),
        "sample": (_BYTES, "Some visits' features, from which an encoding is fitted or a model is restated"),
    },
    "progress": {
        **MARKER,
        "log": (_TEXT, "The log's folder; null if it is the run's own"),
        "settings": (_TEXT, "JSON: the settings of the run and its policies, with sweeps expanded"),
        "layouts": (_TEXT, "JSON, by policy: the [layout](#the-layout-of-state) of its state"),
        "traits": (_TEXT, "JSON, by policy: what the report must know of it"),
        "recipes": (_TEXT, "JSON, by policy: the settings with which to train it"),
        "models": (_TEXT, "JSON, by fixed policy: a digest of what its model chose"),
        "starts": (_TEXT, "JSON, by policy: a digest of the state that `start_from` copied"),
        "carousel": (_TEXT, "JSON: a carousel's positions"),
        "state_base": (
            pa.struct(dict.fromkeys(("first_segment", "user_events", "retired_in", "retired_updates"), _COUNT)),
            "What rollbacks and retirements have done. State rows count from `first_segment` on",
        ),
        "pairs": (
            _list_of(policy=_TEXT, other=_TEXT, **_PAIR_FIELDS),
            "For each pair of policies, Σw², Σw²r and Σw²r² over events that both matched, with w = 1/ρ",
        ),
        "shared_state": (_list_of(policy=_TEXT, state=_BYTES), "Each policy's state that belongs to no user or item"),
        "committed_at": (_TIME, "When the commit was made"),
        "seconds": (_NUMBER, "How long it took"),
        "events_per_second": (_NUMBER, "The commit's events divided by its `seconds`"),
        "lag_seconds": (_NUMBER, "From the segment's `last_time` to the commit"),
        "tally": (_BYTES, "Sums by [group of users](estimates.md#intervals), by item and by hour, as compressed Arrow"),
        "total": (_BYTES, "In every 256th segment, the same for all segments so far"),
        "erasures": (_COUNT, "How often [`erase`](erasing.md) has run so far"),
        "erased_keys": (pa.list_(_COUNT), "Hashes of the users erased after it, if a `start_from` run may hold them"),
    },
    "events": {
        **_SEGMENT,
        "start": (
            _COUNT,
            "The position in the segment at which the row's chunk of events starts. Below 0 for late rewards",
        ),
        "bucket": (_COUNT, "The [bucket](#user_state) of the row's users, or -1 if a small chunk is one row"),
        "events": (_COUNT, "How many new events the row holds"),
        "block": (_BYTES, "All of their fields but the context, as compressed Arrow"),
        "context": (_BYTES, "The users' features, stored apart because most policies do not read them"),
    },
    "event_keys": _SEGMENT | {"block": (_BYTES, "Some events' times, and a hash of each one's id, item and time")},
    "position_sums": _SEGMENT | {"block": (_BYTES, "Sums by item and position, through the row's segment")},
    "items": {
        **_SEGMENT,
        "item_id": (_TEXT, "An item that first appeared, or [got other features](features.md#items-that-change)"),
        "features": (_VECTOR, "The single feature 1 if it has none. Null if it retired, or a rollback undid it"),
        "on_trial": (_FLAG, "Whether a live run has [yet to take it into its catalogue](live.md#items)"),
    },
    "rejects": {
        **_SEGMENT,
        "file": (_TEXT, "The input that holds the line"),
        "line": (_COUNT, "Its number, from 1"),
        "reason": (_TEXT, "The kind of fault, the same text for each line that has it"),
        "detail": (_TEXT, "The value at fault"),
        "text": (_TEXT, "The line's first 2,000 characters. Empty for a duplicate from input such as Parquet"),
    },
    "messages": {
        **_SEGMENT,
        "time": (_TIME, "The message's time"),
        "event_id": (_TEXT, "The id that joins a reward to its impression"),
        "is_reward": (_FLAG, "Whether it came from the stream of rewards"),
        "file": (_TEXT, "Its file, or its Kafka partition"),
        "line": (_COUNT, "Its line, or its offset"),
        "reward": (_NUMBER, "As in the message"),
        "user_id": (_TEXT, "As in the message"),
        "item_id": (_TEXT, "As in the message"),
        "propensity": (_NUMBER, "As in the message"),
        "candidates": (_TEXTS, "As in the message"),
        "features": (_list_of(name=_TEXT, value=_TEXT), "The user's features"),
        "outcomes": (_list_of(name=_TEXT, value=_NUMBER), "Its [further outcomes](rewards.md#further-outcomes)"),
        "kept": (_list_of(name=_TEXT, value=_TEXT), "Its [kept columns](fixed-policies.md#kept-columns)"),
        "position": (pa.int32(), "Its slot in a carousel"),
        "ab_test": (_TEXT, "As in the [service's record](service.md)"),
        "arm": (_TEXT, "As in the service's record"),
        "ab_unit": (_TEXT, "As in the service's record"),
        "catalogue_digest": (_TEXT, "As in the service's record"),
        "catalogue_excluded": (_TEXTS, "As in the service's record"),
        "is_learnt": (_FLAG, "Whether it can change no more. It is then kept, in part, only to spot duplicates"),
        "unpinned_position": (pa.int32(), "As in the record of a [page with pins](carousels.md#serving-a-page)"),
        "never_shown": (_FLAG, "Whether it says that its decision was [never shown](live.md#messages)"),
        "id_bucket": (pa.int32(), "A hash of its event id, by which tasks share the join"),
    },
    "sightings": {
        **_SEGMENT,
        "time": (_TIME, "The end of a step of time"),
        "item_id": (_TEXT, "An item that was a candidate in that step"),
    },
    "arm_sums": {
        **_SEGMENT,
        "ab_test": (_TEXT, "The test's name and its arms' shares, such as `main: control=0.5; linucb=0.5`"),
        "arm": (_TEXT, "The arm that made the decisions"),
        "unit": (_TEXT, "A hash that stands for the user. Each anonymous visit has its own"),
        "decisions": (_COUNT, "The number of decisions"),
        "reward": (_NUMBER, "The sum of their rewards. A late reward has a row without decisions"),
        "time": (_TIME, "The second in which they were made. Null with one stream"),
        "rewards": (_COUNT, "How many messages brought those rewards. This and the next are null with one stream"),
        "late": (_COUNT, "How many of those came after the wait"),
        "lost": (_COUNT, "How many others came too late to count"),
        "delay": (_NUMBER, "The most seconds from one of the decisions to a reward that counts"),
        "each": (_NUMBER, "What each of the row's decisions has earned"),
        "earlier": (_NUMBER, "In a row of late rewards, what each had earned before"),
    },
    "metrics": {
        **_POLICY,
        **_SEGMENT,
        "period": (
            _COUNT,
            "Its number in the segment, from 0. It has up to `metric_period` events, or as many late rewards",
        ),
        "traffic": (_TEXT, "`learning`, or `deployment` for what a `learning_share` below 1 keeps from learning"),
        "time": (_TIME, "The time of the row's last event"),
        "ctr": (_NUMBER, "`match_weight_reward / match_weight`; null without a match"),
        **_SUMS,
    },
    "breakdowns": {
        **_SEGMENT,
        **_POLICY,
        "slice_column": (_TEXT, "The column of the slice"),
        "slice_value": (_TEXT, "Its value. Each that the log [tracks](slices.md#many-values) has rows"),
        "outcome": (_TEXT, "The further outcome that takes the place of r"),
        **{name: column for name, column in _SUMS.items() if name != "regret"},
        "within_pages": (_VECTOR, "In a carousel, the products of terms within pages: a 9 × 9 matrix, by rows"),
        "pairs": (
            _list_of(other=_TEXT, **_PAIR_FIELDS, within_pages=_VECTOR),
            "As in `progress`, for each earlier policy, with the 2 × 2 products of the two policies' replay terms."
            " Empty with over 20 policies",
        ),
    },
    "user_state": {
        **_SEGMENT,
        **_POLICY,
        "user_id": (_TEXT, "The log's user id. In a log without ids, the number of the user's cluster"),
        "bucket": (_COUNT, "Which of 64 fixed groups the user is in. They are learnt in the shard `bucket % shards`"),
        "updates": (_COUNT, "Rewards that the policy has learnt from for this user"),
        **{name: _EVENT_SUMS[name] for name in ("events", "logged_reward", "matched", "clicks")},
        **{name: _MATCH_SUMS[name] for name in ("match_weight", "match_weight_reward")},
        "theta": (_VECTOR, "The user's weights on the observed features and then the hidden ones, or null"),
        "state": (_BYTES, "The whole record as float64. Its [layout](#the-layout-of-state) is internal"),
    },
    "item_state": {
        **_SEGMENT,
        **_POLICY,
        "item_id": (_TEXT, "The item"),
        "updates": (_COUNT, "Rewards that the policy has learnt from for this item"),
        "features": (_VECTOR, "The observed features, as of the row's segment"),
        "hidden": (_VECTOR, "The learnt features, or null. With no `updates`, the policy's starting values"),
        "state": (_BYTES, "As in `user_state`"),
    },
    "snapshots": {
        **_SEGMENT,
        "number": (_COUNT, "The snapshot's number"),
        "time": (_TIME, "The time of events at which it was taken"),
        "rows": (_COUNT, "How many rows of state it has"),
    },
}


def schema_of(table: str) -> pa.Schema:
    return pa.schema({name: kind for name, (kind, _) in TABLES[table].items()})
