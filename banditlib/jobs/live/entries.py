"""Messages as the join sees them: a few numbers each, with keys in place of their texts."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from banditlib.compiled.hashes import mixed_with_numbers, mixed_with_texts, wide_keys
from banditlib.readers.message_columns import named
from banditlib.readers.table.values import as_mask

FIELDS = 9  # Besides any outcomes.


class Entries(NamedTuple):
    numbers: np.ndarray  # int64, with a column for each message. Its rows are the properties below, in order.

    @classmethod
    def of(cls, messages: pa.Table, outcomes: Sequence[str]) -> Self:
        """`messages` have a `segment`."""
        ids = messages["event_id"].combine_chunks()
        keys, checks = np.stack(wide_keys(ids)) * as_mask(ids.is_valid())
        times = messages["time"].cast(pa.int64()).to_numpy()
        is_reward = messages["is_reward"].to_numpy()
        rewards = messages["reward"].to_numpy()
        items = mixed_with_texts(np.zeros(len(ids), np.int64), messages["item_id"].combine_chunks())

        values = mixed_with_numbers(np.where(is_reward, 0, times), rewards)  # A reward may be timed by its arrival.
        values = mixed_with_numbers(values, messages["propensity"].fill_null(0).to_numpy())
        values = mixed_with_texts(values, messages["user_id"].combine_chunks())

        earned = [rewards, *(values.fill_null(0.0).to_numpy() for values in named(messages["outcomes"], outcomes))]
        places = [messages[name].fill_null(0).to_numpy() for name in ("segment", "line")]
        fields = [keys, checks, times, is_reward, items, values, *places]
        return cls(np.stack(fields + [column.view(np.int64) for column in earned]))

    @property
    def key(self) -> np.ndarray:
        """This and `check` stand for the event id. Both are 0 without one."""
        return self._field(0)

    @property
    def check(self) -> np.ndarray:
        return self._field(1)

    @property
    def time(self) -> np.ndarray:
        return self._field(2)

    @property
    def is_reward(self) -> np.ndarray:
        return np.asarray(self._field(3) != 0)

    @property
    def item(self) -> np.ndarray:
        return self._field(4)

    @property
    def values(self) -> np.ndarray:
        """What a duplicate should have in common with the message that it repeats."""
        return self._field(5)

    @property
    def segment(self) -> np.ndarray:
        return self._field(6)

    @property
    def line(self) -> np.ndarray:
        return self._field(7)

    @property
    def earned(self) -> np.ndarray:
        """A row for the reward, and one for each outcome."""
        return np.ascontiguousarray(self.numbers[FIELDS - 1 :]).view(np.float64)

    @property
    def has_id(self) -> np.ndarray:
        return np.asarray((self.key | self.check) != 0)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.numbers.take(rows, axis=1))

    def _field(self, place: int) -> np.ndarray:
        return np.asarray(self.numbers[place])
