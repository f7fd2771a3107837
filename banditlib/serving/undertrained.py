"""Warning of a model that a replay taught only a small part of its log."""

import warnings

import numpy as np
import pyarrow.compute as pc

from banditlib.core.training import learns_from_everything, training_command, training_options
from banditlib.core.traits import TRAITS
from banditlib.policies.traits import traits_of
from banditlib.serving.commits import Description
from banditlib.store.snapshot import Snapshot

ENOUGH_SHARE = 0.9


def warn_if_undertrained(run: Snapshot, description: Description, shared: np.ndarray, depth: int) -> None:
    """`shared` is the policy's record. The user's code is `depth` calls above this one."""
    settings, label = run.settings, description.variant.label
    if learns_from_everything(settings):
        return
    if TRAITS in settings:
        limit = settings[TRAITS][label]["reward_limit"]
    else:
        limit = traits_of(description.variant.policy, description.shape, settings["learning_share"] < 1).reward_limit
    events = pc.sum(run.read("progress", ["events"])["events"], min_count=0).as_py()
    learnt = int(shared["updates"][0])
    if learnt < ENOUGH_SHARE * events and (limit is None or learnt < limit):
        command = training_command(training_options(settings, label), run.log_root, run.root)
        warnings.warn(
            f"{label} has learnt from {learnt:,} of the {events:,} events of {run.root}, as evaluation needs. "
            f"Before you serve it, train it on all of them: {command}",
            stacklevel=depth + 1,
        )
