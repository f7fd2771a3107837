"""An item's weights on the details d of a visit: the rest of its context, and then the curves."""

from typing import Any

from banditlib.compiled.jit import Record, kernel
from banditlib.compiled.lanes import stretch
from banditlib.compiled.vectors import flat, tail
from banditlib.policies.pooled import separate
from banditlib.policies.pooled.penalties import CURVE, REST
from banditlib.policies.pooled.separate import Belief


@kernel
def _parts(shared: Record, d: Any) -> tuple[Any, Any]:
    """The rest, and the curves that are in use."""
    split = len(d) - shared.knots.size
    return stretch(d, 0, split), stretch(d, split, int(shared.curve_count) * shared.knots.shape[1])


@kernel
def predict(shared: Record, item: Record, d: Any) -> tuple[Belief, Belief]:
    gram, moment = flat(item.detail_gram), flat(item.detail_moment)
    rest, curves = _parts(shared, d)
    of_rest = separate.predict(rest, gram, moment, shared.penalty[REST])
    of_curves = separate.predict(curves, tail(gram, len(rest)), tail(moment, len(rest)), shared.penalty[CURVE])
    return of_rest, of_curves


@kernel
def learn(shared: Record, item: Record, d: Any, error: float, variance: float) -> None:
    gram, moment = flat(item.detail_gram), flat(item.detail_moment)
    rest, curves = _parts(shared, d)
    separate.learn(rest, gram, moment, shared.penalty[REST], error, variance)
    separate.learn(curves, tail(gram, len(rest)), tail(moment, len(rest)), shared.penalty[CURVE], error, variance)
