"""The reward models of the doubly robust estimate.

Each predicts an event before it sees that event, so the estimate stays unbiased however poor the model is.
"""

from typing import Any

from banditlib.compiled.jit import Record, kernel
from banditlib.policies.pooled.separate import additions

# Each mean is shrunk as if this many more events had shown no effect.
PRIOR_EVENTS = 50.0

# For the model that reads the context, the same for a record's constant, and for each other weight per feature.
_SHARED_PRIORS = (1.0, 4.0)
_ITEM_PRIORS = (20.0, 10.0)
_LARGEST_FEATURE = 5.0  # In standard deviations. A wild value must not make a wild prediction.


@kernel
def predict(shared: Record, user: Record, item: Record, context: Any) -> float:
    """An item's mean reward plus a user's mean residual."""
    return _item_mean(shared, item) + _user_mean(user)


@kernel
def fit(shared: Record, user: Record, item: Record, context: Any, reward: float) -> None:
    user.model_sum += reward - _item_mean(shared, item)
    user.model_count += 1.0
    item.model_sum += reward
    item.model_count += 1.0
    shared.model_sum += reward
    shared.model_count += 1.0


@kernel
def predict_from_context(shared: Record, user: Record, item: Record, context: Any) -> float:
    """A linear function of the context that all items share, one of the item's own, and the user's mean residual."""
    shared_mean, _ = _linear(shared, _SHARED_PRIORS, context)
    item_mean, _ = _linear(item, _ITEM_PRIORS, context)
    return shared_mean + item_mean + _user_mean(user)


@kernel
def fit_to_context(shared: Record, user: Record, item: Record, context: Any, reward: float) -> None:
    """Each weight has sums of its own, so an event costs as much as the context is long, and shards can add them."""
    shared_mean, shared_variance = _linear(shared, _SHARED_PRIORS, context)
    item_mean, item_variance = _linear(item, _ITEM_PRIORS, context)
    error = reward - shared_mean - item_mean
    variance = 1.0 + shared_variance + item_variance
    _add_error(shared, _SHARED_PRIORS, context, error, variance)
    _add_error(item, _ITEM_PRIORS, context, error, variance)
    user.model_sum += error
    user.model_count += 1.0


@kernel
def _item_mean(shared: Record, item: Record) -> float:
    overall = shared.model_sum / (shared.model_count + 1.0)
    return (item.model_sum + PRIOR_EVENTS * overall) / (item.model_count + PRIOR_EVENTS)


@kernel
def _user_mean(user: Record) -> float:
    return user.model_sum / (user.model_count + PRIOR_EVENTS)


@kernel
def _linear(record: Record, priors: tuple[float, float], context: Any) -> tuple[float, float]:
    """What a record's weights predict, and the variance of that over the noise's."""
    mean = variance = 0.0
    for i in range(len(record.model_gram)):
        feature = _feature(context, i)
        doubt = 1.0 / (record.model_gram[i] + _penalty(priors, context, i))
        mean += feature * doubt * record.model_moment[i]
        variance += feature * doubt * feature
    return mean, variance


@kernel
def _add_error(record: Record, priors: tuple[float, float], context: Any, error: float, variance: float) -> None:
    for i in range(len(record.model_gram)):
        gram, moment = record.model_gram[i], record.model_moment[i]
        to_gram, to_moment = additions(
            _feature(context, i), gram, moment, _penalty(priors, context, i), error, variance
        )
        record.model_gram[i] += to_gram
        record.model_moment[i] += to_moment


@kernel
def _feature(context: Any, i: int) -> float:
    return min(max(float(context[i]), -_LARGEST_FEATURE), _LARGEST_FEATURE)


@kernel
def _penalty(priors: tuple[float, float], context: Any, i: int) -> float:
    return priors[0] if i == 0 else priors[1] * len(context)
