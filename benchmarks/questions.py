"""What a fixed policy with two slices costs, as a ratio to a replay of `random` on the same file.

python benchmarks/questions.py FOLDER [--rows N] [--engine NAME]
"""

import argparse
import json
import shutil
import statistics
import sys
from pathlib import Path

from common import hardware, measure

sys.path.append(str(Path(__file__).parents[1]))
from tests.questions.shop import POLICIES, Shop

PART_ROWS = 500_000
TURNS = 7
QUESTIONS = {"slices": ["device", "country"], "policies": {"mine": POLICIES["by-choice"]}}
RANDOM = {"policies": {"random": {}}}
# It prints the seconds of the replay and its report, without Python's start and the imports.
_REPLAY = """
import json, sys, time
from banditlib import replay, report
started = time.monotonic()
report(replay(sys.argv[1], sys.argv[2], config=json.loads(sys.argv[3])))
print(time.monotonic() - started)
"""
_INGEST = "import json, sys, banditlib; banditlib.ingest(sys.argv[1], sys.argv[2], config=json.loads(sys.argv[3]))"


def write(file: Path, count: int) -> None:
    for first in range(0, count, PART_ROWS):
        rows = Shop().log(min(PART_ROWS, count - first), seed=first, first_second=first)
        rows.drop(columns=["new_chance", "new_scores"]).to_csv(file, index=False, mode="a", header=not first)


def seconds(program: str, given: Path, out: Path, config: dict) -> tuple[float, float]:
    """Of the whole command, and of the work within it."""
    shutil.rmtree(out, ignore_errors=True)
    cost = measure(sys.executable, "-c", program, given, out, json.dumps(config))
    return cost.seconds, float((cost.output.split() or ["nan"])[-1]) if program == _REPLAY else cost.seconds


def compare(title: str, inputs: tuple[Path, Path], out: Path, engine: str) -> None:
    """Each goes first in every other turn. The first turn compiles, and is not counted."""
    sides = list(zip(inputs, (QUESTIONS, RANDOM), strict=True))
    turns = []
    for number in range(TURNS + 1):
        order = [0, 1] if number % 2 else [1, 0]
        times = {side: seconds(_REPLAY, sides[side][0], out, sides[side][1] | {"engine": engine}) for side in order}
        turns.append((times[0], times[1]))
    for place, part in enumerate(("whole command", "without imports")):
        ratios = [mine[place] / random[place] for mine, random in turns[1:]]
        base = statistics.median(random[place] for _, random in turns[1:])
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{title}, {part}: {statistics.median(ratios):.2f} times random's {base:.2f} s ({spread})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--engine", default="embedded")
    options = parser.parse_args()
    folder = options.folder / f"questions-{options.rows}"
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "shop.csv"
    if not file.exists():
        write(file, options.rows)

    print(f"{options.rows:,} synthetic rows on the {options.engine} engine; {hardware()}; medians of {TURNS} turns")
    compare("From CSV", (file, file), folder / "run", options.engine)
    logs = folder / "log-with-columns", folder / "log"
    for log, config in zip(logs, (QUESTIONS, RANDOM), strict=True):
        seconds(_INGEST, file, log, config | {"engine": "embedded"})
    compare("From an ingested log", logs, folder / "run", options.engine)


if __name__ == "__main__":
    main()
