"""`learn` on both engines, beside bare Structured Streaming that only copies the messages into Delta.

python benchmarks/live_speed.py [--only copy|spark|embedded]... [--match TEXT]

All get the same backlog, and take it in micro-batches of one size. The embedded engine reads only folders.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import hardware
from live_traffic import as_lines, as_streams, drop, events, write_items

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))
from tests.live.broker import Broker  # noqa: E402

CONTENDERS = ("copy", "spark", "embedded")
BATCHES = {100_000: 10, 1_000: 30}  # By their number of events.
WARM_UP = 2  # Gaps between commits that are left out, besides the first batch.
USERS, WAIT_SECONDS, BATCH_SECONDS = 10_000, 10, 10


def backlog(root: Path, broker: Broker, size: int, streams: int, source: str) -> dict:
    """The sources of a `[live]` section."""
    rng = np.random.default_rng(0)
    users = rng.integers(USERS, size=(BATCHES[size], size))
    batches = [as_streams(events(n * size, own, size / BATCH_SECONDS), streams) for n, own in enumerate(users)]
    sources = {}
    for name in batches[0]:
        files = [as_lines(batch[name]) for batch in batches]
        if source == "folder":
            folder = root / f"{name}-{size}-{streams}"
            for number, content in enumerate(files):
                drop(folder, number, content)
            sources[name] = {"folder": str(folder), "max_per_batch": 1}
        else:
            topic, messages = broker.create_topic(), b"".join(files).splitlines()
            broker.send(topic, messages)
            limit = 2 * -(-len(messages) // len(files) // 2)  # Spark divides it between the two partitions.
            sources[name] = {"kafka": broker.address, "topic": topic, "max_per_batch": limit}
    return sources


def run_contender(name: str, cases: dict, root: Path) -> dict[str, list[float]]:
    (root / name).mkdir()
    (root / name / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, ROOT / "benchmarks" / "live_contender.py", name, root / name]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=CONTENDERS, help="a contender to run; may be repeated")
    parser.add_argument("--match", default="", help="a part of the names of the cases to run")
    options = parser.parse_args()
    print(hardware())

    seconds = {}
    with tempfile.TemporaryDirectory() as scratch, Broker(scratch) as broker:
        root = Path(scratch)
        table = {"items": write_items(root / "items.csv")}
        cases = {}
        for size, source, streams in itertools.product(BATCHES, ("folder", "Kafka"), (1, 2)):
            name = f"{size:,} events, {source}, {streams} stream{'s' * (streams > 1)}"
            if options.match in name:
                sources = backlog(root, broker, size, streams, source)
                cases[name] = {
                    "table": table,
                    "live": sources | {"wait_seconds": WAIT_SECONDS},
                    "batches": BATCHES[size],
                }
        for contender in options.only or CONTENDERS:
            own = {name: case for name, case in cases.items() if contender != "embedded" or "folder" in name}
            for name, polling in (("default polling", {}), ("polling every 0.1 s", {"poll_seconds": 0.1})):
                if contender == "spark" and options.match in f"reward to served model, {name}":
                    live = {"impressions": {"kafka": broker.address, "topic": broker.create_topic()}}
                    own[f"reward to served model, {name}"] = {"table": table, "live": live} | polling
            found = run_contender(contender, own, root)
            # The end of a backlog is a batch of another size.
            seconds[contender] = {name: np.mean(gaps[WARM_UP:-1]) for name, gaps in found.items()}

    figures = pd.DataFrame(seconds)
    for one, other in itertools.pairwise(name for name in CONTENDERS if name in figures):
        figures[f"{one}/{other}"] = figures[one] / figures[other]
    print("Mean seconds for each micro-batch of synthetic events")
    print(figures.to_string(float_format="{:.3f}".format, na_rep=""))


if __name__ == "__main__":
    main()
