"""Replay of a click log (section 4.2): R6A's files, or a generated log whose true click probabilities are known."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import Field, NonNegativeFloat

from banditlib.config import Config
from banditlib.core.errors import BanditError
from banditlib.core.events import Events, Items
from banditlib.formats.clusters import assign_clusters, fit_centres
from banditlib.formats.lines import open_bytes
from banditlib.formats.records import Parsed, Reject
from banditlib.formats.yahoo.line import R6A
from banditlib.formats.yahoo.reader import YahooReader
from banditlib.learning.local import LocalRun
from banditlib.research.dataset import Dataset, PolicyResult, TrialResult
from banditlib.research.generator import PREFIX
from banditlib.research.world import Structure, World

_DAILY_FILE = re.compile(r"[^._].*\.\d{8}(\.gz)?")
_ADVICE = (
    "expected files such as ydata-fp-td-clicks-v1_0.20090501.gz, data set R6A from https://webscope.sandbox.yahoo.com/"
    "; without --data a generated log is used"
)

POINTS_PER_DAY = 4
_WEIGHT, _REWARD, _TRUTH = range(3)  # The columns of `_day_sums`.


class YahooFiles(NamedTuple):
    paths: list[Path]
    items: Items
    lines: list[Counter[str]]  # How many of each file's are "events" and "rejected".
    first_rejects: list[Reject | None]

    @property
    def source(self) -> str:
        generated = any(path.name.startswith(PREFIX) for path in self.paths)
        return "synthetic: generated files in R6A's format" if generated else "Yahoo R6A"

    def day(self, day: int, max_reject_share: float) -> Events:
        lines = self.lines[day]
        reject = self.first_rejects[day]
        if reject and lines["rejected"] > max_reject_share * lines.total():
            raise BanditError(
                f"{reject.file} has {lines['rejected']:,} bad lines, more than max_reject_share allows, from line "
                f"{reject.line} on ({reject.reason}); {_ADVICE}"
            )
        return Events.concatenate([parsed for parsed in _read(self.paths[day]) if isinstance(parsed, Events)])


def survey(folder: Path) -> YahooFiles:
    """Find the daily files and read them through, since a run must know all items before it starts."""
    if (folder / "yahoo").is_dir():
        folder /= "yahoo"
    found = sorted(path for path in folder.glob("*") if _DAILY_FILE.fullmatch(path.name))
    # A file that was gunzipped beside its original is one day, not two.
    paths = [path for path in found if not (path.suffix == ".gz" and path.with_suffix("") in found)]
    if not paths:
        raise BanditError(f"{folder} has no daily click files; {_ADVICE}")
    features: dict[str, np.ndarray] = {}
    counts = []
    first_rejects = []
    for path in paths:
        lines: Counter[str] = Counter()
        first_reject = None
        for parsed in _read(path):
            if isinstance(parsed, Items):
                new = dict(zip(parsed.ids.to_pylist(), parsed.features, strict=True))
                features = new | features  # An item keeps its first features.
            elif isinstance(parsed, Events):
                lines["events"] += len(parsed)
            elif isinstance(parsed, Reject):
                lines["rejected"] += 1
                if first_reject is None:
                    first_reject = parsed
        if not lines["events"]:
            raise BanditError(f"{path} has no line in R6A's format; {_ADVICE}")
        counts.append(lines)
        first_rejects.append(first_reject)
    items = Items(pa.array(list(features)), np.array(list(features.values())))
    return YahooFiles(paths, items, counts, first_rejects)


def _read(path: Path) -> Iterator[Parsed]:
    with open_bytes(path) as stream:
        yield from YahooReader(str(path), R6A).read(stream)


class GeneratedClicks(Dataset):
    x_label: ClassVar[str] = "Days"

    days: int = Field(2, ge=1, le=3_650)
    events_per_day: int = Field(1_000_000, ge=1, le=20_000_000)
    observed: NonNegativeFloat = Structure.observed
    quality: NonNegativeFloat = Structure.quality
    taste: NonNegativeFloat = Structure.taste
    training_days: int = Field(0, ge=0)  # Never evaluated, and seen only by a run with `pretrain_days`.

    def measure(self, loaded: YahooFiles | None, config: Config) -> TrialResult:
        structure = Structure(self.observed, self.quality, self.taste)
        world = World(self.days * self.events_per_day, self.days, config.seed[0], structure)
        days = len(loaded.paths) if loaded else self.days
        if days <= self.training_days:
            raise BanditError(f"the log has {days} day(s), and this study needs more than {self.training_days}")

        def read(day: int) -> tuple[Events, np.ndarray | None]:
            """The day's events, and the true probabilities of their clicks if those are known."""
            if loaded:
                return loaded.day(day, config.max_reject_share), None
            return world.day(day)

        run = LocalRun(config, loaded.items if loaded else world.items)
        centres = None
        daily_sums = []  # For each evaluated day: the log's sums, and then each policy's.
        for day in range(days):
            is_evaluated = day >= self.training_days
            is_learnt = is_evaluated or bool(config.pretrain_days)
            if not is_learnt and centres is not None:
                continue
            events, truth = read(day)
            if centres is None:  # The first day gives the clusters, whether or not it is learnt.
                centres = fit_centres(events.context, config.clusters)
            if not is_learnt:
                continue
            choices = run.feed(assign_clusters(events, centres))
            if is_evaluated:
                weights = [np.ones(len(events)), *choices.weight.values()]
                daily_sums.append([_day_sums(weight, events.reward, truth) for weight in weights])

        logged, *replayed = np.concatenate(daily_sums, axis=1)
        metrics = {"ctr_ratio": _REWARD} if loaded else {"true_ctr_ratio": _TRUTH, "ctr_ratio": _REWARD}
        policies = {
            label: self._measured(own, logged, metrics) for label, own in zip(run.labels, replayed, strict=True)
        }
        source = loaded.source if loaded else "synthetic: a generated click log, not Yahoo's"
        return TrialResult(int(logged[:, _WEIGHT].sum()), source, policies)

    def _measured(self, own: np.ndarray, logged: np.ndarray, metrics: dict[str, int]) -> PolicyResult:
        """`metrics` gives the column of the sums for each name. The curve follows the first."""
        values = {name: float(_ratio(own.sum(axis=0), logged.sum(axis=0), at)) for name, at in metrics.items()}
        x = self.training_days + (np.arange(len(logged)) + 0.5) / POINTS_PER_DAY
        curve_column = next(iter(metrics.values()))
        return PolicyResult(values, x, _ratio(own.T, logged.T, curve_column))


class Yahoo(GeneratedClicks):
    """With a folder of files, the fields that describe a generated log are not read."""

    def load(self, folder: Path | None) -> YahooFiles | None:
        return survey(folder) if folder else None


def _day_sums(weight: np.ndarray, reward: np.ndarray, truth: np.ndarray | None) -> np.ndarray:
    """A row for each part of the day: Σw, Σw·reward and, if it is known, Σw·truth."""
    rows = np.flatnonzero(weight)
    part = rows * POINTS_PER_DAY // len(weight)
    terms = [weight[rows], weight[rows] * reward[rows]]
    if truth is not None:
        terms.append(weight[rows] * truth[rows])
    return np.column_stack([np.bincount(part, term, POINTS_PER_DAY) for term in terms])


def _ratio(own: np.ndarray, logged: np.ndarray, column: int) -> np.ndarray:
    """A policy's CTR over the log's, or NaN where there is no match or no click to tell."""
    with np.errstate(divide="ignore", invalid="ignore"):
        own_ctr = own[column] / own[_WEIGHT]
        logged_ctr = logged[column] / logged[_WEIGHT]
        return np.asarray(own_ctr / logged_ctr)
