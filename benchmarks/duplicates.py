"""What finding duplicates costs `banditlib ingest` on the embedded engine, in time and in memory."""

import argparse
import shutil
import statistics
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
from common import hardware, measure

ITEMS, USERS, PART_ROWS = 20, 50_000, 500_000
TURNS = 10
_INGEST = "import sys, banditlib; banditlib.ingest(*sys.argv[1:3], engine='embedded', overrides={%s})"
WITH_SEARCH = _INGEST % ""
# No event ids are read, and no group of keys is searched.
_NO_GROUPS = "from banditlib.ingestion.surveyor import Surveyor; Surveyor._groups = lambda *_: 0; "
WITHOUT_SEARCH = _NO_GROUPS + _INGEST % "'table.event_id': ''"


def write(file: Path, count: int, repeated_share: float) -> None:
    """Ten events in each second, with UUIDs, and ten candidates each."""
    rng = np.random.default_rng(0)
    pools = np.array(["|".join(f"sku-{(first + step) % ITEMS}" for step in range(10)) for first in range(ITEMS)])
    for first in range(0, count, PART_ROWS):
        pool = rng.integers(ITEMS, size=PART_ROWS)
        rows = pd.DataFrame(
            {
                "event_id": [uuid.UUID(bytes=rng.bytes(16)) for _ in range(PART_ROWS)],
                "timestamp": pd.to_datetime(1_740_000_000 + (first + np.arange(PART_ROWS)) // 10, unit="s"),
                "user_id": [f"u{user}" for user in rng.integers(USERS, size=PART_ROWS)],
                "item_id": [f"sku-{item}" for item in (pool + rng.integers(10, size=PART_ROWS)) % ITEMS],
                "reward": (rng.random(PART_ROWS) < 0.05).astype(int),
                "propensity": 0.1,
                "candidates": pools[pool],
            }
        )
        rows = rows.loc[rows.index.repeat(1 + (rng.random(PART_ROWS) < repeated_share))]
        rows.to_csv(file, index=False, mode="a", header=not first)


def log_file(folder: Path, count: int, repeated_share: float = 0.0) -> Path:
    file = folder / f"{count}-{repeated_share}.csv"
    if not file.exists():
        write(file, count, repeated_share)
    return file


def ingest(program: str, file: Path, watch_memory: bool = False):
    log = file.with_name("log")
    shutil.rmtree(log, ignore_errors=True)
    return measure(sys.executable, "-c", program, file, log, watch_memory=watch_memory)


def one_turn(number: int, file: Path) -> tuple[float, float]:
    """Seconds with the search and without. Each goes first in every other turn."""
    programs = (WITHOUT_SEARCH, WITH_SEARCH) if number % 2 else (WITH_SEARCH, WITHOUT_SEARCH)
    seconds = {program: ingest(program, file).seconds for program in programs}
    return seconds[WITH_SEARCH], seconds[WITHOUT_SEARCH]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=2_000_000)
    options = parser.parse_args()
    folder = options.folder / "duplicates"
    folder.mkdir(parents=True, exist_ok=True)
    print(hardware())
    for share in (0.0, 0.1):
        file = log_file(folder, options.rows, share)
        ingest(WITH_SEARCH, file)  # Compiles.
        turns = [one_turn(number, file) for number in range(TURNS)]
        searching, plain = (statistics.median(times) for times in zip(*turns, strict=True))
        ratios = [one / other for one, other in turns]
        ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {share:.0%} repeated | {searching:.1f} s | {plain:.1f} s | {ratio} |", flush=True)
    for count in (options.rows, 10 * options.rows):
        cost = ingest(WITH_SEARCH, log_file(folder, count), watch_memory=True)
        print(f"| {count:,} rows | {cost.seconds:.0f} s | {cost.peak_bytes / 1e9:.2f} GB |", flush=True)
