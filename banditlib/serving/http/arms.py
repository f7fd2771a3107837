"""Who answers a request: one model, or the arm of an A/B test that its user belongs to."""

import os
import random
from bisect import bisect_right
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from banditlib.compiled.draws import text_key
from banditlib.core.errors import BanditError
from banditlib.core.markers import FIXED
from banditlib.core.messages import AB_TEST, AB_UNIT, ARM, CONTROL, RANDOM, UNIT_BYTES, ABTest, pinned_version, unit_of
from banditlib.engines.opening import open_stored_run
from banditlib.formats.table.ids import NO_USER
from banditlib.serving.decisions import Decision, ExplainedDecision, Filled, Slate
from banditlib.serving.http.messages import ChoiceRequest, RankRequest, ServiceSettings, SlateRequest
from banditlib.serving.model import Model, checked_request, decide, encoding_of, fill, load_model, user_text
from banditlib.serving.pages import page
from banditlib.serving.scorer import PARTS


class Arm(NamedTuple):
    model: Model  # An arm that has none of its own still needs one, to check requests as the run would.
    baseline: str | None = None  # CONTROL or RANDOM.
    exploration: float = 0.0  # Of a baseline.

    def rank(self, asked: RankRequest) -> Decision | ExplainedDecision:
        given = self._user(asked), asked.candidates, asked.k, asked.features, asked.exclude
        if not self.baseline:
            return decide(self.model, *given, asked.explain, _key(asked))
        request = checked_request(self.model, *given, _key(asked))
        size, draws = len(request.pool.ids), random.Random(request.key)
        epsilon = self._epsilon(asked.candidates)
        if epsilon == 1.0:
            places = draws.sample(range(size), asked.k)
        else:
            first = draws.randrange(size) if draws.random() < epsilon else 0
            places = [first, *(place for place in range(asked.k) if place != first)][: asked.k]
        probability = epsilon / size + (1 - epsilon) * (places[0] == 0)
        record = request.record(self.baseline, self.model.segment, places[0], probability)
        decision = Decision([request.pool.given[place] for place in places], [0.0] * asked.k, probability, record)
        return ExplainedDecision(*decision, [dict.fromkeys(PARTS, 0.0)] * asked.k) if asked.explain else decision

    def slate(self, asked: SlateRequest) -> Slate:
        choose = self._fill_in_given_order if self.baseline else partial(fill, self.model)
        of_visit = partial(choose, self._user(asked), asked.features, _key(asked))
        return page(
            of_visit, asked.candidates, asked.k, asked.exclude, asked.pins, bool(encoding_of(self.model).whole_ids)
        )

    def _fill_in_given_order(
        self, user: Any, features: Any, key: int | None, candidates: Any, k: int, exclude: Any
    ) -> Slate:
        request = checked_request(self.model, user, candidates, k, features, exclude, key)
        size, draws = len(request.pool.ids), random.Random(request.key)
        epsilon = self._epsilon(candidates)
        places = draws.sample(range(size), k) if draws.random() < epsilon else list(range(k))
        probabilities = [epsilon / size + (1 - epsilon) * (place == slot) for slot, place in enumerate(places)]
        return request.filled_with(self.baseline or "", self.model.segment, Filled(places, probabilities), [0.0] * k)

    def _epsilon(self, candidates: Any) -> float:
        """A baseline's chance of a uniform choice. The caller gives a catalogue no order."""
        return 1.0 if self.baseline == RANDOM or candidates is None else self.exploration

    def _user(self, asked: ChoiceRequest) -> Any:
        """Where users are clusters, `learn` goes by the features. The visitor's own id then only picks the arm."""
        return None if asked.features is not None and encoding_of(self.model).centres else asked.user


def _key(asked: ChoiceRequest) -> int | None:
    """A retry then draws alike on any machine."""
    return None if asked.event_id is None else text_key(asked.event_id, text_key(str(asked.user))) % 2**63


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
        place = bisect_right(self._bounds, int.from_bytes(unit) / 256**UNIT_BYTES)
        return self._arms[place], {AB_TEST: self._text, ARM: self._names[place], AB_UNIT: unit.hex()}


def _unit(test_name: str, user_id: str | None) -> bytes:
    """Each anonymous visit is a user of its own, as in `learn`."""
    return os.urandom(UNIT_BYTES) if user_id is None or user_id in NO_USER else unit_of(test_name, user_id)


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
