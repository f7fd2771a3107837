"""Who answers a request: one model, or the arm of an A/B test that its user belongs to."""

import hashlib
import os
import random
from bisect import bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

from banditlib.core.errors import BanditError
from banditlib.core.markers import FIXED
from banditlib.core.messages import AB_TEST, AB_UNIT, ARM, CONTROL, RANDOM, ABTest, pinned_version
from banditlib.engines.opening import open_stored_run
from banditlib.formats.table.ids import NO_USER
from banditlib.serving.decisions import Decision, ExplainedDecision
from banditlib.serving.http.messages import RankRequest, ServiceSettings
from banditlib.serving.model import Model, checked_request, encoding_of, load_model, user_text
from banditlib.serving.scorer import PARTS

_UNIT_BYTES = 8


class Arm(NamedTuple):
    model: Model  # An arm that has none of its own still needs one, to check requests as the run would.
    baseline: str | None = None  # CONTROL or RANDOM.
    exploration: float = 0.0  # Of a baseline.

    def rank(self, asked: RankRequest) -> Decision | ExplainedDecision:
        # Where users are clusters, `learn` goes by the features. The visitor's own id then only picks the arm.
        user = None if asked.features is not None and encoding_of(self.model).centres else asked.user
        if self.baseline:
            return self._in_given_order(user, asked, self.baseline)
        return self.model.rank(
            user, asked.candidates, asked.k, features=asked.features, exclude=asked.exclude, explain=asked.explain
        )

    def _in_given_order(self, user: Any, asked: RankRequest, baseline: str) -> Decision | ExplainedDecision:
        request = checked_request(self.model, user, asked.candidates, asked.k, asked.features, asked.exclude)
        size = len(request.pool.ids)
        draws = random.Random(request.key)
        if baseline == RANDOM or asked.candidates is None:  # The caller gave a catalogue no order.
            places = draws.sample(range(size), asked.k)
            probability = 1 / size
        else:
            first = draws.randrange(size) if draws.random() < self.exploration else 0
            places = [first, *(place for place in range(asked.k) if place != first)][: asked.k]
            probability = self.exploration / size + (1 - self.exploration) * (first == 0)
        record = request.record(baseline, self.model.segment, places[0], probability)
        decision = Decision([request.pool.given[place] for place in places], [0.0] * asked.k, probability, record)
        return ExplainedDecision(*decision, [dict.fromkeys(PARTS, 0.0)] * asked.k) if asked.explain else decision


class Arms:
    def __init__(self, settings: ServiceSettings) -> None:
        self._test = test = settings.ab_test
        if test is None:
            model = load_model(
                settings.run, settings.policy, exploration=settings.exploration, segment=settings.segment
            )
            self._arms = [Arm(model)]
        else:
            self._arms = _load_arms(settings, test)
            self._text = str(test)
            self._names = list(test.shares)
            self._bounds = list(accumulate(test.shares.values()))[:-1]
        self.models = list(dict.fromkeys(arm.model for arm in self._arms))

    def choose(self, user: Any) -> tuple[Arm, dict[str, Any]]:
        """Also what the decision's record says of that."""
        if self._test is None:
            return self._arms[0], {}
        unit = _unit(self._test.name, None if user is None else user_text(self.models[0], user))
        place = bisect_right(self._bounds, int.from_bytes(unit) / 256**_UNIT_BYTES)
        return self._arms[place], {AB_TEST: self._text, ARM: self._names[place], AB_UNIT: unit.hex()}


def _unit(test_name: str, user_id: str | None) -> bytes:
    """The same in every process. Each anonymous visit is a user of its own, as in `learn`."""
    if user_id is None or user_id in NO_USER:
        return os.urandom(_UNIT_BYTES)
    return hashlib.blake2b(f"{test_name}: {user_id}".encode(), digest_size=_UNIT_BYTES).digest()


def _load_arms(settings: ServiceSettings, test: ABTest) -> list[Arm]:
    run = open_stored_run(settings.run)
    if clash := {feature.name for feature in run.encoding.user_columns} & {AB_TEST, ARM, AB_UNIT}:
        raise BanditError(f"{run.root} has a feature named {min(clash)}, and an A/B test's records need that key")
    labels = [label for label, stored in run.settings["policies"].items() if stored["type"] != FIXED]
    models = {}
    for name in test.shares:
        if name in labels or name not in (CONTROL, RANDOM):
            label, segment = pinned_version(name)
            models[name] = load_model(settings.run, label or None, exploration=settings.exploration, segment=segment)
    any_model = next(iter(models.values()), None)
    if any_model is None:
        any_model = load_model(settings.run, labels[0] if labels else None, exploration=settings.exploration)
    return [Arm(models[name]) if name in models else Arm(any_model, name, settings.exploration) for name in test.shares]
