"""What the benchmarks share: synthetic events in memory, and timing of whole commands."""

import os
import platform
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from banditlib.config import Config
from banditlib.formats.clusters import assign_clusters, fit_centres
from banditlib.learning.local import LocalRun
from banditlib.research.world import World


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # Of the command's own process and those that it waited for.
    peak_bytes: int  # Of all its processes together, with shared pages counted once.
    output: str


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    return f"{names[0].partition(': ')[2] if names else platform.processor()}, {os.cpu_count()} cores"


def measure(*command, watch_memory=False) -> Cost:
    with tempfile.TemporaryFile("w+") as output:
        before, started, peak = os.times(), time.monotonic(), 0
        process = psutil.Popen([str(part) for part in command], stdout=output, stderr=output)
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_full_info().pss for one in [process, *process.children(True)]))
            with suppress(psutil.TimeoutExpired):
                process.wait(1)
        code = process.wait()
        seconds, after = time.monotonic() - started, os.times()
        output.seek(0)
        if code:
            raise subprocess.SubprocessError(f"{command} failed: {output.read()[-2000:]}")
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        return Cost(seconds, cpu, peak, output.read())


def clustered_days(world: World, clusters: int = 160):
    """Each day's events as `ingest` would give them, and the true probability of each logged click."""
    centres = None
    for day in range(world.days):
        events, truth = world.day(day)
        centres = fit_centres(events.context, clusters) if centres is None else centres
        yield assign_clusters(events, centres), truth


def true_ctr_ratios(world: World, configs: dict[str, Config]) -> dict[tuple[str, str], float]:
    """By configuration and policy: the true click probability of the matched events, over that of all events."""
    runs = {name: LocalRun(config, world.items) for name, config in configs.items()}
    sums = {(name, label): np.zeros(2) for name, run in runs.items() for label in run.labels}
    logged = 0.0
    for events, truth in clustered_days(world):
        logged += truth.sum()
        for name, run in runs.items():
            for label, weight in run.feed(events).weight.items():
                sums[name, label] += weight @ truth, weight.sum()
    return {key: clicks / weight / (logged / world.events) for key, (clicks, weight) in sums.items()}
