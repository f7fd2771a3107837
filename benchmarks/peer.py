"""Vowpal Wabbit's replay of the same events, with one linear model per arm."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import Cost, measure

from banditlib.events import Events

MODEL = ("--cb_explore_adf", "--explore_eval", "-q", "ui", "--ignore_linear", "u")
GREEDY = ("--epsilon", "0", "--multiplier", "0.05")


class Rates(NamedTuple):
    """Events per second, with the time to start subtracted."""

    text: float
    cache: float
    cache_per_cpu_second: float


def write_log(events: Events, path: Path, count: int, true_propensity: bool = False) -> None:
    ids = events.item_ids.to_pylist()
    pools = [[f"|i {ids[item]}\n" for item in pool] for pool in np.split(events.pool_items, events.pool_offsets[1:-1])]
    columns = (events.context, events.pool, events.shown, events.reward, events.propensity)
    with path.open("w") as file:
        for context, pool, shown, click, propensity in zip(
            *(column[:count].tolist() for column in columns), strict=True
        ):
            user = " ".join(f"{index}:{value:.6f}" for index, value in enumerate(context, 1))
            label = f"0:{-int(click)}:{propensity if true_propensity else 0.05:.6g} "
            file.write(f"shared |u {user}\n{''.join(pools[pool][:shown])}{label}{''.join(pools[pool][shown:])}\n")


def run(log: Path, *options: str) -> Cost:
    return measure(sys.executable, "-m", "vowpalwabbit", "-d", log, *MODEL, *options)


def rates(events: Events, folder: Path, count: int = 1_000_000) -> Rates:
    log, tiny, cache = folder / "peer.vw", folder / "tiny.vw", folder / "peer.cache"
    count = min(count, len(events))
    write_log(events, log, count)
    write_log(events, tiny, 1)
    cache.unlink(missing_ok=True)
    run(log, *GREEDY, "--cache_file", str(cache))
    start, text, cached = run(tiny, *GREEDY), run(log, *GREEDY), run(log, *GREEDY, "--cache_file", str(cache))
    return Rates(
        count / (text.seconds - start.seconds),
        count / (cached.seconds - start.seconds),
        count / (cached.cpu_seconds - start.cpu_seconds),
    )


def ctr(log: Path, *options: str) -> float:
    """Its own IPS estimate. The multiplier is the smallest propensity, which makes its rejection sampling exact."""
    output = run(log, "--multiplier", "0.04", "--cache_file", str(log.with_suffix(".cache")), *options).output
    return -float(re.search(r"average loss = (\S+)", output)[1])
