"""What must stay the same for a run to be resumed."""

from collections.abc import Mapping, Sequence
from typing import Any

from banditlib.config import Config
from banditlib.core.errors import BanditError
from banditlib.core.markers import ProgressMarker
from banditlib.core.settings import first_difference
from banditlib.core.training import SHAPING_SETTINGS, Recipe
from banditlib.policies.fixed import UNNAMED_MODEL
from banditlib.store.paths import normalise

# These decide how input is read or how work is divided, and the log checks its own.
_NOT_COMPARED = {
    *("policies", "clusters", "max_reject_share", "table", "live"),
    *("engine", "tasks", "commit_events", "poll_seconds", "upkeep_commits", "keep_seconds", "start_from"),
}


def run_settings(config: Config) -> dict[str, Any]:
    """Every setting that can change a run's results, with defaults spelt out."""
    policies = {variant.label: variant.as_stored() for variant in config.variants()}
    return config.model_dump(mode="json", exclude=_NOT_COMPARED) | {"policies": policies}


def stored_config(marker: ProgressMarker, labels: Sequence[str] | None = None) -> Config:
    """A configuration that learns as a run did, with these of its policies or with all."""
    settings = marker.settings
    labels = list(settings["policies"]) if labels is None else labels
    for label in labels:
        if settings["policies"][label].get("model") == UNNAMED_MODEL:
            raise BanditError(f"a stored segment is not learnt yet, and needs the model of {label}; resume learn first")
    return Config.of_run({**settings, "start_from": marker.recipes[labels[0]].run.get("start_from")}, labels)


def recipes(config: Config) -> dict[str, Recipe]:
    """By label."""
    of_run = config.model_dump(mode="json", include={*SHAPING_SETTINGS, "start_from"}, exclude_defaults=True)
    if config.start_from:  # Its records must have the same fields.
        of_run |= {"start_from": normalise(config.start_from), "reward_model": config.reward_model}
    return {
        variant.label: Recipe(of_run, variant.policy.model_dump(mode="json", exclude_defaults=True))
        for variant in config.variants()
    }


def check_settings(run: str, stored: Mapping[str, Any], config: Config) -> None:
    given = run_settings(config)
    stored_labels = ", ".join(sorted(stored["policies"]))
    given_labels = ", ".join(sorted(given["policies"]))
    difference: str | None = f"the policies {stored_labels}, not {given_labels}"
    if stored_labels == given_labels:
        difference = first_difference(stored, given)
    if difference:
        raise BanditError(f"{run} was started with {difference}; use the same settings or another --out")
