"""Finding a key among sorted ones."""

from typing import Any

from banditlib.compiled.jit import kernel


@kernel
def first_not_below(stored: Any, key: int, start: int) -> int:
    """The first place from `start` on whose key is at least this one. The nearer it is, the sooner it is found."""
    place, step = start, 1
    while place + step <= len(stored) and stored[place + step - 1] < key:
        place += step
        step *= 2
    while step > 1:
        step //= 2
        place += step * (stored[min(place + step, len(stored)) - 1] < key)
    return min(place, len(stored))
