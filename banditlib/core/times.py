"""Times as markers hold them, and as microseconds since 1970."""

from datetime import UTC, datetime, timedelta

EPOCH = datetime.fromtimestamp(0, UTC)


def as_microseconds(time: datetime) -> int:
    return (time - EPOCH) // timedelta(microseconds=1)


def as_time(microseconds: int) -> datetime:
    return EPOCH + timedelta(microseconds=microseconds)
