"""Joining rewards to impressions, and counting each once.

Accepted messages are only ever appended. What happens to one follows from its time and from the clock before and
after the micro-batch, so no state is rewritten. Spark's own stream join would drop late rows without a trace.
"""

from pyspark.sql import Column, DataFrame, Window, WindowSpec
from pyspark.sql import functions as sql

from banditlib.backends.live import Clock, Earning
from banditlib.core.markers import DUPLICATE_MESSAGE

LATE_IMPRESSION = "the impression came too late"
LATE_REWARD = "the reward came after its impression's waiting time"
ORPHAN = "the reward has no impression within the waiting time"
UNPLACED = "the reward names none of the items that were shown under its event id"

_FIRST_REWARD = Earning()


def passes(clock: Clock, waits: int) -> Column:
    """Whether a message becomes this many waits old. In this form Parquet's statistics can skip the others."""
    start = sql.timestamp_micros(sql.lit(clock.before - waits * clock.wait))
    end = sql.timestamp_micros(sql.lit(clock.after - waits * clock.wait))
    return (sql.col("time") > start) & (sql.col("time") <= end)


def stirs(clock: Clock) -> Column:
    """Whether a stored message may fall due, or become an orphan."""
    return passes(clock, 1) | passes(clock, 2)


def _is_released(clock: Clock) -> Column:
    """Whether a stored event of a single stream falls due. One that is learnt already was stored without features."""
    return passes(clock, 0) & sql.col("features").isNotNull()


def remembered(
    stored: DataFrame, clock: Clock, joined: bool, new: DataFrame | None, earning: Earning = _FIRST_REWARD
) -> DataFrame:
    """The stored messages that can still matter. Given the `new` ones, only those of events that stir in this batch.

    Three waits of traffic can be a hundred batches, which would otherwise all be shuffled and sorted.
    """
    recent = stored.where(sql.col("time") > sql.timestamp_micros(sql.lit(clock.forgotten))).drop("segment")
    due = passes(clock, 1) if joined else _is_released(clock)
    waiting = recent.where(~due).drop("candidates")  # Only an impression that falls due needs its bulk.
    if joined and earning.outcome_places:
        waiting = waiting.withColumn("features", sql.when(sql.col("is_reward"), sql.col("features")))
    else:
        waiting = waiting.drop("features")
    if new is not None:
        ids = new.select("event_id")
        ids = ids.union(recent.where(stirs(clock)).select("event_id")) if joined else ids
        hashes = sql.broadcast(ids.select(sql.xxhash64("event_id").alias("stirring")))
        waiting = waiting.join(hashes, sql.xxhash64("event_id") == sql.col("stirring"), "left_semi")
    return recent.where(due).unionByName(waiting, allowMissingColumns=True)


def decide(
    new: DataFrame,
    earlier: DataFrame | None,
    clock: Clock,
    joined: bool,
    in_order: bool = False,
    earning: Earning = _FIRST_REWARD,
) -> DataFrame:
    """The messages with `reason` (to reject it now), `keep` (store it) and `due` (learn it now, with `reward`).

    A duplicate that differs from the message that was kept also has `conflicts`.
    With `in_order`, an event of a single stream waits until the clock has reached it.
    """
    messages = new.withColumn("is_new", sql.lit(True))
    if earlier is not None:
        messages = messages.unionByName(earlier.withColumn("is_new", sql.lit(False)))
    messages = messages.withColumn("content", sql.xxhash64(*(name for name in new.columns if name != "file")))
    return _decide_two_streams(messages, clock, earning) if joined else _decide_one_stream(messages, clock, in_order)


def _same_event(*further: Column) -> WindowSpec:
    """Messages without an id are spread out by their content."""
    return Window.partitionBy("event_id", "slot", sql.when(sql.col("event_id").isNull(), sql.col("content")), *further)


def _with_first(messages: DataFrame, earning: Earning = _FIRST_REWARD) -> DataFrame:
    """Of an event's impressions, and of its rewards, `first` is a stored one, or the earliest, or the best rewarded.

    Where rewards are combined, each that differs from the others in its time or its values is a first.
    """
    is_reward = sql.col("is_reward")
    version = sql.when(is_reward, sql.struct("time", "reward", *_outcomes(earning)))
    by_arrival = (_same_event(version) if earning.rule else _same_event()).orderBy(
        is_reward, "is_new", "time", sql.desc("reward"), "file", "line", "content"
    )
    first_of_its_kind = sql.coalesce(sql.lag(is_reward).over(by_arrival) != is_reward, sql.lit(True))
    first = sql.col("event_id").isNull() | first_of_its_kind
    # A reward may be timed by its arrival.
    values = sql.xxhash64("user_id", "reward", "propensity", sql.when(~is_reward, sql.col("time")))
    first_values = sql.last(sql.when(sql.col("first"), values), ignorenulls=True).over(by_arrival)
    conflicts = sql.col("is_new") & (values != first_values)
    return messages.withColumn("first", first).withColumn("conflicts", conflicts)


def _decide_one_stream(messages: DataFrame, clock: Clock, in_order: bool) -> DataFrame:
    time = sql.unix_micros("time")
    is_new = sql.col("is_new")
    has_id = sql.col("event_id").isNotNull()
    messages = _with_first(messages.withColumn("slot", sql.col("item_id")))
    reason = sql.when(is_new & ~sql.col("first"), DUPLICATE_MESSAGE)
    reason = reason.when(has_id & (time <= clock.forgotten), LATE_IMPRESSION)
    waits = (time > clock.after) & sql.lit(in_order)
    return messages.where(is_new | _is_released(clock)).withColumns(
        {"reason": reason, "due": reason.isNull() & ~waits, "keep": is_new & reason.isNull() & (has_id | waits)}
    )


def _with_slots(messages: DataFrame, late: Column) -> DataFrame:
    """Impressions that share an id and show different items are a page. Only there must a reward name its item."""
    same_id = Window.partitionBy("event_id")
    shown = sql.when(~sql.col("is_reward") & ~late, sql.col("item_id"))
    first_item = sql.min(shown).over(same_id)
    is_page = sql.coalesce(first_item != sql.max(shown).over(same_id), sql.lit(False))
    only_item = sql.when(sql.col("is_reward") & ~is_page, first_item)
    return messages.withColumns({"is_page": is_page, "slot": sql.coalesce(only_item, sql.col("item_id"))})


def _decide_two_streams(messages: DataFrame, clock: Clock, earning: Earning) -> DataFrame:
    time = sql.unix_micros("time")
    is_new = sql.col("is_new")
    is_reward = sql.col("is_reward")
    late = is_new & ~is_reward & (time + clock.wait <= clock.before)
    messages = _with_first(_with_slots(messages, late), earning)
    first = sql.col("first")
    same_event = _same_event()
    messages = messages.withColumn("shown_at", sql.max(sql.when(first & ~is_reward & ~late, time)).over(same_event))
    shown_at = sql.col("shown_at")
    fits = sql.coalesce(sql.abs(time - shown_at) <= clock.wait, sql.lit(False))
    missed = is_new & shown_at.isNotNull() & (~fits | (shown_at + clock.wait <= clock.before))
    expired = sql.when(is_new, time + 2 * clock.wait <= clock.after).otherwise(passes(clock, 2))
    reason = (
        sql.when(is_new & ~first, DUPLICATE_MESSAGE)
        .when(late, LATE_IMPRESSION)
        .when(is_reward & missed, LATE_REWARD)
        .when(is_reward & ~fits & expired, sql.when(sql.col("is_page") & shown_at.isNull(), UNPLACED).otherwise(ORPHAN))
    )
    messages = messages.withColumn("reason", reason)
    accepted = sql.col("reason").isNull()
    counts = is_reward & accepted & fits
    earned = _earned(sql.col("reward"), counts, earning.rule)
    return _with_outcomes(messages, counts, earning).withColumns(
        {
            "keep": is_new & accepted,
            "due": ~is_reward & accepted & passes(clock, 1),
            "reward": sql.when(is_reward, sql.col("reward")).otherwise(earned),
        }
    )


def _earned(value: Column, counts: Column, rule: str | None) -> Column:
    """What the rewards that count make of this value, on every message of their event."""
    counted = sql.when(counts, value)
    if rule in (None, "max"):
        return sql.coalesce(sql.max(counted).over(_same_event()), sql.lit(0.0))
    in_order = _same_event().orderBy("time", "file", "line", "reward")  # This also fixes the rounding of a sum.
    whole_event = in_order.rowsBetween(Window.unboundedPreceding, Window.unboundedFollowing)
    combined = {"first": sql.first(counted, True), "last": sql.last(counted, True), "sum": sql.sum(counted)}[rule]
    return sql.coalesce(combined.over(whole_event), sql.lit(0.0))


def _outcomes(earning: Earning) -> list[Column]:
    values = [sql.get("features", place).cast("double") for place in earning.outcome_places]
    return [sql.coalesce(value, sql.lit(0.0)) for value in values]


def _with_outcomes(messages: DataFrame, counts: Column, earning: Earning) -> DataFrame:
    """Each impression's `features`, with the outcomes of its rewards in their places."""
    if not earning.outcome_places:
        return messages
    earned = [_earned(value, counts, earning.rule).cast("string") for value in _outcomes(earning)]
    messages = messages.withColumn("earned", sql.array(*earned))
    first, stop = earning.outcome_places[0], earning.outcome_places[-1] + 1
    features = sql.col("features")
    filled = sql.concat(sql.slice(features, 1, first), "earned", sql.slice(features, stop + 1, sql.size(features)))
    return messages.withColumn("features", sql.when(sql.col("is_reward"), features).otherwise(filled)).drop("earned")
