"""Writing a synthetic world as R6A text, with its true probabilities beside it."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip

from banditlib.core.console import Progress
from banditlib.core.errors import BanditError
from banditlib.research.world import DAY_SECONDS, EVENTS_PER_DAY, FIRST_ARTICLE_ID, START, Visits, World

PREFIX = "synthetic-clicks."
TRUTH_FOLDER = "_truth"  # Readers skip names that start with an underscore.
MAX_DAYS = 3_650

_TRUTH = pa.schema([("shown", pa.float32()), ("mean", pa.float32()), ("best", pa.float32())])
_FEATURES = " 2:0.000000 3:0.000000 4:0.000000 5:0.000000 6:0.000000 1:1.000000"
_HEAD = f"0000000000 000000 0 |user{_FEATURES}"
_CANDIDATE = f" |000000{_FEATURES}"
_THREE_DIGITS = np.frombuffer("".join(f"{number:03}" for number in range(1000)).encode(), np.uint8).reshape(1000, 3)


def generate(
    directory: str | os.PathLike[str], events: int, days: int | None = None, seed: int = 0, *, progress: bool = False
) -> list[Path]:
    """Write a synthetic log in R6A's format, one gzip file a day, and return the files.

    `days` defaults to as many as R6A would take for so many events. For each file, `_truth/` holds a Parquet file
    with one row a line: the true click probability of the `shown` article, and the `mean` and `best` in the pool.

    >>> files = banditlib.generate("ydata", events=20_000, days=2)
    >>> len(files)
    2
    """
    if days is None:
        days = max(1, round(events / EVENTS_PER_DAY))
    if events < 1 or seed < 0:
        raise BanditError("the number of events must be at least 1, and the seed at least 0")
    if not 1 <= days <= min(events, MAX_DAYS):
        raise BanditError(f"days must be between 1 and {min(events, MAX_DAYS):,}, not {days}")
    return write_world(World(events, days, seed), Path(directory), progress=progress)


def write_world(world: World, directory: Path, shuffled: bool = False, progress: bool = False) -> list[Path]:
    """`shuffled` lists each line's candidates in a new order."""
    dates = [datetime.fromtimestamp(START + day * DAY_SECONDS, UTC) for day in range(world.days)]
    paths = [directory / f"{PREFIX}{date:%Y%m%d}.gz" for date in dates]
    strays = sorted(set(directory.glob(f"{PREFIX}*")) - set(paths))
    if strays:
        raise BanditError(f"{strays[0]} belongs to another synthetic log; remove it or choose another folder")
    try:
        (directory / TRUTH_FOLDER).mkdir(parents=True, exist_ok=True)
        with (
            Progress("Generating", world.events, "events", progress) as bar,
            ThreadPoolExecutor(os.cpu_count()) as pool,
        ):
            list(pool.map(lambda day: _write_day(world, day, paths[day], shuffled, bar), range(world.days)))
    except OSError as error:
        raise BanditError(f"cannot write to {directory}: {error.strerror}") from None
    return paths


def truth_path(log_file: Path) -> Path:
    return log_file.parent / TRUTH_FOLDER / f"{log_file.stem}.parquet"


def _write_day(world: World, day: int, path: Path, shuffled: bool, bar: Progress) -> None:
    candidates = _fill(_CANDIDATE, len(world.items.ids), world.items.features)
    _put_digits(candidates[:, 2:8], FIRST_ARTICLE_ID + np.arange(len(candidates)))
    order = np.random.default_rng(day)
    unfinished = path.with_name(f".{path.name}")
    with (
        unfinished.open("wb") as file,
        igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as text,
        pq.ParquetWriter(truth_path(path), _TRUTH, use_dictionary=False) as truth,
    ):
        for visits in world.visits(day):
            count = len(visits.shown)
            pools = visits.pool[np.newaxis]  # One row serves every line, unless each has an order of its own.
            if shuffled:
                pools = order.permuted(np.tile(pools, (count, 1)), axis=1)
            pool_text = candidates[pools].reshape(len(pools), -1)
            text.write(_lines(visits, pool_text).data)
            truth.write_table(_truth_rows(visits))
            bar.advance(count)
    unfinished.replace(path)


def _truth_rows(visits: Visits) -> pa.Table:
    columns = [visits.shown_probability, visits.probabilities.mean(axis=1), visits.probabilities.max(axis=1)]
    return pa.table([column.astype(np.float32) for column in columns], schema=_TRUTH)


def _lines(visits: Visits, pool_text: np.ndarray) -> np.ndarray:
    """Every field has a fixed width, so lines are the rows of a matrix of bytes."""
    head = _fill(_HEAD, len(visits.shown), visits.context)
    head[:, :10] = np.frombuffer(f"{visits.seconds[0]:010}".encode(), np.uint8)
    _put_digits(head[:, 11:17], FIRST_ARTICLE_ID + visits.pool[visits.shown])
    head[:, 18] += visits.click
    lines = np.empty((len(head), head.shape[1] + pool_text.shape[1] + 1), np.uint8)
    lines[:, : head.shape[1]] = head
    lines[:, head.shape[1] : -1] = pool_text
    lines[:, -1] = ord("\n")
    return lines.reshape(-1)


def _fill(template: str, count: int, features: np.ndarray) -> np.ndarray:
    """`count` copies of the template as bytes, each with one row of `features` in place of its zeros."""
    rows = np.tile(np.frombuffer(template.encode(), np.uint8), (count, 1))
    for index in range(2, 7):
        at = template.index(f" {index}:") + 3
        scaled = np.rint(features[:, index - 1] * 1e6).astype(np.int32)
        units, millionths = np.divmod(scaled, 1_000_000)
        rows[:, at] += units.astype(np.uint8)
        _put_digits(rows[:, at + 2 : at + 8], millionths)
    return rows


def _put_digits(six_columns: np.ndarray, numbers: np.ndarray) -> None:
    high, low = np.divmod(numbers, 1000)
    six_columns[:, :3] = _THREE_DIGITS.take(high, axis=0)
    six_columns[:, 3:] = _THREE_DIGITS.take(low, axis=0)
