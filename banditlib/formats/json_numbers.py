"""JSON's grammar of numbers, for compiled scans. Some byte that no number holds must follow in the data."""

from typing import Any

from banditlib.compiled.jit import kernel

BAD = -1  # In place of a position.

_MINUS, _PLUS, _POINT, _ZERO, _NINE, _SMALL_E = b"-+.09e"
_LOWER_CASE = 0x20


@kernel
def end_of_number(data: Any, at: int) -> int:
    at += data[at] == _MINUS
    at = at + 1 if data[at] == _ZERO else _end_of_digits(data, at)
    if at != BAD and data[at] == _POINT:
        at = _end_of_digits(data, at + 1)
    if at != BAD and data[at] | _LOWER_CASE == _SMALL_E:
        has_sign = data[at + 1] == _PLUS or data[at + 1] == _MINUS
        at = _end_of_digits(data, at + 1 + has_sign)
    return at


@kernel
def _end_of_digits(data: Any, start: int) -> int:
    at = start
    while _ZERO <= data[at] <= _NINE:
        at += 1
    return at if at > start else BAD
