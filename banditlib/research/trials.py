"""From an experiment's file to its trials, and running one in any process. docs/paper.md describes the file."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import pyarrow as pa
from pydantic import Field

from banditlib.config import Config, ConfigSource, Variant, load_config, read_settings
from banditlib.core.errors import BanditError
from banditlib.core.settings import Settings, grid, suggestion
from banditlib.research.clicks import GeneratedClicks, Yahoo
from banditlib.research.dataset import Dataset
from banditlib.research.hetrec import Delicious, LastFM
from banditlib.research.simulation import Simulation
from banditlib.research.summary import MAIN_STUDY

DATASETS: dict[str, type[Dataset]] = {
    "simulation": Simulation,
    "clicks": GeneratedClicks,
    "yahoo": Yahoo,
    "lastfm": LastFM,
    "delicious": Delicious,
}

_KEYS = [("study", pa.string()), ("policy", pa.string()), ("settings", pa.string()), ("seed", pa.int64())]
RESULTS = pa.schema(
    [
        *_KEYS,
        ("metric", pa.string()),
        ("value", pa.float64()),
        ("events", pa.int64()),
        ("title", pa.string()),
        ("source", pa.string()),
        ("row", pa.int64()),  # The order of the file, which Delta does not keep.
    ]
)
CURVES = pa.schema([*_KEYS, ("x", pa.float64()), ("value", pa.float64())])


class Study(Settings):
    """One comparison, with one figure. Any other key in its section is a setting of the run."""

    title: str = ""
    max_seeds: int | None = Field(None, ge=1)  # Use only the first of the file's seeds.
    figure: Literal["curves", "finals"] = "curves"
    x: str | None = None  # The swept setting to plot final values against.
    reference: str | None = None  # The policy that `relative` divides by.
    data: dict[str, Any] = Field(default_factory=dict)


class _Outline(Settings):
    dataset: str
    studies: dict[str, dict[str, Any]] = Field(default_factory=dict)


class Trial(NamedTuple):
    """All of a study's policies on the events of one seed, under one value of each swept setting."""

    name: str
    study: Study
    condition: dict[str, Any]
    dataset: Dataset
    config: Config
    variants: list[Variant]


def plan_trials(
    file: ConfigSource, overrides: Mapping[str, Any] | None = None, policies: Sequence[str] | None = None
) -> list[Trial]:
    """With `policies`, only the main study is run, on those."""
    main = read_settings(file, overrides)
    if "dataset" not in main:
        raise BanditError(f"{file} is not an experiment: it needs dataset = one of {', '.join(DATASETS)}")
    outline = _Outline.parse({key: main.pop(key) for key in _Outline.model_fields if key in main})
    if outline.dataset not in DATASETS:
        raise BanditError(f"unknown dataset '{outline.dataset}'; {suggestion(outline.dataset, DATASETS)}")
    dataset_type = DATASETS[outline.dataset]
    trials = list(_study_trials(MAIN_STUDY, dataset_type, main, policies))
    if policies:
        return trials

    main_data = trials[0].study.data
    inherited = {key: value for key, value in main.items() if key not in Study.model_fields}
    for name, section in outline.studies.items():
        if name == MAIN_STUDY or not name.replace("-", "").replace("_", "").isalnum():
            raise BanditError(f"studies.{name}: use letters, digits, '-' and '_', and another name than {MAIN_STUDY}")
        try:
            own_data = Study.parse({"data": section.get("data", {})}).data
            values = inherited | section | {"data": main_data | own_data}
            trials += _study_trials(name, dataset_type, values, None)
        except BanditError as error:
            raise BanditError(f"studies.{name}: {error}") from None
    return trials


def _study_trials(
    name: str, dataset_type: type[Dataset], values: dict[str, Any], policies: Sequence[str] | None
) -> Iterator[Trial]:
    study = Study.parse({key: value for key, value in values.items() if key in Study.model_fields})
    settings = {key: value for key, value in values.items() if key not in Study.model_fields}
    given_seeds = settings.pop("seed", 0)
    seeds = Config.parse({"seed": given_seeds}).seed[: study.max_seeds]
    for data_point, settings_point in itertools.product(grid(study.data), grid(settings)):
        dataset = dataset_type.parse(study.data | data_point, "data")
        for seed in dict.fromkeys(seeds):
            config = load_config(settings | settings_point | {"seed": seed}, policies=policies)
            variants = config.variants()
            labels = [variant.label for variant in variants]
            if study.reference and not policies and study.reference not in labels:
                raise BanditError(f"reference: '{study.reference}' is not one of the study's policies")
            yield Trial(name, study, data_point | settings_point, dataset, config, variants)


class TrialRows(NamedTuple):
    results: list[dict[str, Any]]
    curves: list[dict[str, Any]]


def run_trial(trial: Trial, loaded: Any, backwards: bool = False) -> TrialRows:
    """`backwards` takes the policies in reverse, which changes no result."""
    sections = trial.config.policies
    order = list(reversed(sections) if backwards else sections)
    config = trial.config.model_copy(update={"policies": {name: sections[name] for name in order}})
    outcome = trial.dataset.measure(loaded, config)
    reference = outcome.policies.get(trial.study.reference or "")
    about = {"events": outcome.events, "title": trial.study.title, "source": outcome.source}
    rows = TrialRows([], [])
    for variant in trial.variants:
        measured = outcome.policies[variant.label]
        settings = json.dumps(trial.condition | variant.swept)
        keys = {"study": trial.name, "policy": variant.group, "settings": settings, "seed": config.seed[0]}
        values = dict(measured.values)
        main_metric = next(iter(values))
        if reference and reference.values[main_metric]:
            values["relative"] = values[main_metric] / reference.values[main_metric]
        rows.results.extend(keys | about | {"metric": name, "value": _finite(value)} for name, value in values.items())
        points = zip(measured.x.tolist(), measured.curve.tolist(), strict=True)
        rows.curves.extend(keys | {"x": x, "value": _finite(value)} for x, value in points)
    return rows


def to_tables(trials: list[TrialRows]) -> tuple[pa.Table, pa.Table]:
    """`results` and `curves`."""
    results = [row for rows in trials for row in rows.results]
    numbered = [row | {"row": number} for number, row in enumerate(results)]
    curves = [row for rows in trials for row in rows.curves]
    return pa.Table.from_pylist(numbered, RESULTS), pa.Table.from_pylist(curves, CURVES)


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
