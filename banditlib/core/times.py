"""Times are whole microseconds since 1970."""

from datetime import UTC, datetime, timedelta

MICROSECONDS = 1_000_000
HOUR = 3_600 * MICROSECONDS
DAY = 24 * HOUR
EPOCH = datetime.fromtimestamp(0, UTC)


def as_microseconds(time: datetime) -> int:
    return (time - EPOCH) // timedelta(microseconds=1)


def as_time(microseconds: int) -> datetime:
    return EPOCH + timedelta(microseconds=microseconds)
