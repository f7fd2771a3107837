"""What a policy gets if each user's record names some items, and its kernels need those items' present records.

Such a policy has these fields, and the engine fills in those of items and of the shared record:

| Record | Field | Meaning |
| --- | --- | --- |
| User | `recalled` | The keys of some items. 0 is none |
| Item | `key` | From its id alone |
| All | `generation` | How many times items had retired when the item started, or when the user last looked for theirs |
"""

from typing import Any, NamedTuple

import numpy as np

from banditlib.compiled.jit import Record, kernel, routine

GONE = -1


class Known(NamedTuple):
    """The items at hand. They include every stored item that a visiting user recalls."""

    items: Any
    keys: Any  # A hash table, whose size is a power of two,
    rows: Any  # and the row of each key.
    found: Any  # Room for the rows of one user's items.


def recalls(user_type: np.dtype) -> bool:
    return "recalled" in (user_type.names or ())


def profile_type(item_type: np.dtype) -> tuple[np.dtype, int]:
    """An item's fields from `key` to `summary`, which are all that `recall_user` may read, and their first byte."""
    names = list(item_type.names or ())
    fields = [(name, item_type[name]) for name in names[names.index("key") : names.index("summary") + 1]]
    return np.dtype(fields, align=True), sum(item_type[name].itemsize for name in names[: names.index("key")])


def recalled_keys(users: np.ndarray) -> np.ndarray:
    """A key occurs once for each user who recalls it."""
    keys = users["recalled"]
    return np.asarray(keys[keys != 0.0])


@kernel
def _place(keys: Any, key: float) -> int:
    """Where the key is in the table, or else the free place that it would take."""
    mask = len(keys) - 1
    place = int(key) & mask
    while keys[place] != key and keys[place] != 0.0:
        place = (place + 1) & mask
    return place


@kernel
def index_items(items: Any, recalled_count: int) -> Known:
    """`known_items` within a routine, which spares a request two calls from Python."""
    size = _table_size(len(items))
    known = Known(items, np.zeros(size), np.empty(size, np.int64), np.empty(recalled_count, np.int64))
    for row in range(len(items)):
        _insert(known.keys, known.rows, items[row].key, row)
    return known


@kernel
def _table_size(count: int) -> int:
    size = 2
    while size <= 2 * count:
        size *= 2
    return size


def known_items(items: np.ndarray, user_type: np.dtype) -> Known:
    """For any policy."""
    if not recalls(user_type):
        return Known(items, np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))
    size = _table_size(len(items))
    keys, rows = np.zeros(size), np.empty(size, np.int64)
    _insert_all(keys, rows, items["key"].copy())
    return Known(items, keys, rows, np.empty(user_type["recalled"].shape, np.int64))


def add_known(known: Known, rows: range) -> None:
    """For new items in rows that were blank. A blank row takes no place in the table."""
    for row in rows if len(known.keys) else ():
        _insert(known.keys, known.rows, known.items["key"][row], row)


@kernel
def _insert(keys: Any, rows: Any, key: float, row: int) -> None:
    place = _place(keys, key)
    keys[place] = key
    rows[place] = row


@routine
def _insert_all(keys: Any, rows: Any, item_keys: Any) -> None:
    for row in range(len(item_keys)):
        _insert(keys, rows, item_keys[row], row)


@kernel
def find_row(known: Known, user: Record, key: float) -> int:
    """GONE if the item has retired. One that has since come back is another, to which the user has added nothing."""
    place = _place(known.keys, key)
    if known.keys[place] == 0.0 or known.items[known.rows[place]].generation > user.generation:
        return GONE
    return known.rows[place]
