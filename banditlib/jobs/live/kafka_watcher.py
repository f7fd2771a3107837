"""A Kafka topic: its backlog and its losses, told from offsets.

Counting messages would show neither, since transaction markers, aborted messages and compaction leave gaps.
"""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from banditlib.backends.live import Parser
from banditlib.core.markers import Notice
from banditlib.jobs.live.lanes import Lane, typical_time
from banditlib.jobs.live.watcher import Review, Watcher

LOST_OFFSETS = "Kafka had deleted messages before they were read, so they were never learnt"
RESET_OFFSETS = "a Kafka partition was deleted or cut back, so messages may never have been learnt"


class KafkaWatcher(Watcher):
    _held: Mapping[str, range] = MappingProxyType({})  # The brokers' last answer.

    def after_batch(self, batch: int, lanes: Sequence[Lane], surveyor: Parser, review: Review) -> None:
        ends = _by_partition(self._checkpoint.offset(self._number, batch))
        if not ends:
            return
        before = self._checkpoint.offset(self._number, batch - 1)
        starts = _by_partition(before or self._checkpoint.first_kafka_offset(self._number))
        planned = {partition: range(starts.get(partition, 0), end) for partition, end in ends.items()}
        read = defaultdict(list)
        for lane in lanes:
            read[lane.file].append(lane)

        offsets = sum(map(len, planned.values()))
        # Spark shares the limit among the partitions, and rounds each share down.
        is_full = offsets >= self._source.batch_limit - len(planned)
        has_gaps = offsets > sum(lane.payloads for lane in lanes)
        # Asking takes longer than a small batch, and one answer shows a backlog until that is read.
        is_behind = all(end < self._held.get(partition, range(0)).stop for partition, end in ends.items())
        asks = has_gaps or (is_full and not is_behind)
        if asks:
            self._held = self._backend.kafka_offsets(self._source, list(planned))
        held = self._held if asks else {}

        self._report_resets(batch, _resets(starts, ends, held), review)
        for partition, wanted in planned.items():
            if partition in held and wanted:
                self._report_losses(partition, lost_ranges(wanted, read[partition], held[partition]), review)
            has_more = partition not in held or wanted.stop < held[partition].stop
            if is_full and wanted and has_more:
                reached = typical_time(read[partition])
                review.limits.append(review.position.clock if reached is None else reached)

        # Offsets that went back will be used again, so what was lost of them no longer applies.
        rewound = [partition for partition, wanted in planned.items() if wanted.stop < wanted.start]
        lost_until = review.position.lost_until | dict.fromkeys(rewound, 0)
        review.position = replace(review.position, offsets=review.position.offsets | ends, lost_until=lost_until)

    def _report_losses(self, partition: str, lost: Sequence[range], review: Review) -> None:
        for offsets in lost:
            self._refuse(f"Kafka deleted {_named(partition)} {_span(offsets)} before they were read", review)
            # A loss can span many micro-batches, and one that is refused comes again.
            lost_until = review.position.lost_until
            new = range(max(offsets.start, lost_until.get(partition, 0)), offsets.stop)
            if new:
                review.notices.append(Notice(LOST_OFFSETS, f"{_named(partition)} {_span(new)}", len(new)))
                review.position = replace(review.position, lost_until=lost_until | {partition: new.stop})

    def _report_resets(self, batch: int, resets: Sequence[str], review: Review) -> None:
        for reset in resets:
            self._refuse(f"Kafka's {reset}", review)
            if review.position.refused_batch != batch:
                review.notices.append(Notice(RESET_OFFSETS, reset))

    def _refuse(self, cause: str, review: Review) -> None:
        if self._source.option("failOnDataLoss", "true").lower() != "false":
            review.refusals.append(cause)
            review.fixes.add(f"live.{self._name}.options.failOnDataLoss = false")


def lost_ranges(wanted: range, lanes: Sequence[Lane], held: range) -> list[range]:
    """The offsets from `wanted` on that were not read, and that lie below those which the broker still holds."""
    spans = sorted(span for lane in lanes for span in lane.spans)
    gaps = []
    unread = wanted.start
    for start, stop in [*spans, (sys.maxsize, sys.maxsize)]:
        gaps.append(range(unread, min(start, held.start)))
        unread = stop
    return [gap for gap in gaps if gap]


def _resets(starts: Mapping[str, int], ends: Mapping[str, int], held: Mapping[str, range]) -> list[str]:
    resets = []
    for partition, start in starts.items():
        if partition not in ends:
            resets.append(f"{_named(partition)} is gone from offset {start} on")
        elif ends[partition] < start:
            skipped = f", and its {_span(range(ends[partition]))} are skipped" if ends[partition] else ""
            resets.append(f"{_named(partition)} went back from offset {start} to {ends[partition]}{skipped}")
        elif partition in held and held[partition].stop < ends[partition]:
            resets.append(f"{_named(partition)} went back from offset {ends[partition]} to {held[partition].stop}")
    return resets


def _by_partition(offset: Mapping[str, Mapping[str, int]] | None) -> dict[str, int]:
    """From Spark's JSON to names such as `clicks/0`."""
    flat = {}
    for topic, partitions in sorted((offset or {}).items()):
        for number in sorted(partitions, key=int):
            flat[f"{topic}/{number}"] = partitions[number]
    return flat


def _named(partition: str) -> str:
    topic, _, number = partition.rpartition("/")
    return f"topic {topic} partition {number}"


def _span(offsets: range) -> str:
    return f"offsets {offsets[0]} to {offsets[-1]}"
