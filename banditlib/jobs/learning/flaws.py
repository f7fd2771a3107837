"""What the driver makes of the events on which a fixed policy has no usable choice."""

from collections.abc import Sequence

from banditlib.core.errors import BanditError
from banditlib.core.fixed_faults import EXAMPLES, Flawed
from banditlib.core.markers import SegmentMarker
from banditlib.engine.binding import Flaws


def flawed_events(shards: Sequence[Flaws]) -> list[Flawed]:
    found = []
    for kind in sorted({kind for shard in shards for kind in shard.counts}):
        examples = sorted(example for shard in shards for example in shard.examples[kind])
        events = sum(shard.counts[kind] for shard in shards)
        found.append(Flawed(*kind, events, [place for _, place in examples[:EXAMPLES]]))
    return found


def refuse_many_faults(flawed: Sequence[Flawed], segment: SegmentMarker, max_reject_share: float) -> None:
    """As with rejected lines, a live run goes on whatever their share."""
    for label in dict.fromkeys(one.policy for one in flawed):
        faults = [one for one in flawed if one.policy == label and one.flaw.is_fault]
        events = sum(one.events for one in faults)
        if events > max_reject_share * segment.events and segment.stream is None:
            raise BanditError(
                f"{label} has no usable choice on {events:,} of the {segment.events:,} events of {segment.name}, "
                f"over max_reject_share = {max_reject_share:g}: {'; '.join(map(str, faults))}"
            )
