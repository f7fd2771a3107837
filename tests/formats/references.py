"""The rules of docs/reference/formats.md for features, one value at a time and with no code of the readers' own."""

import math
import statistics
import unicodedata

import numpy as np

from banditlib.core.encoding import Embedding, Numeric
from banditlib.core.errors import BanditError

NO_NUMBER = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-")
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def encode_user(encoding, values):
    vector = [1.0]
    for feature in encoding.user_columns:
        text = spelling(values[feature.name])
        if isinstance(feature, Embedding):
            vector += standardised_list(feature, values[feature.name])
        elif isinstance(feature, Numeric):
            vector.append(standardised(feature, text))
        else:
            words = unicodedata.normalize("NFKC", text).split()
            vector += [float(category == " ".join(words)) for category in feature.categories]
    return np.array(vector, np.float32)


def spelling(value):
    """What a CSV file would hold."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def standardised(feature, text):
    text = text.strip().lower()
    if text in NO_NUMBER:
        return 0.0
    try:
        number = float(TRUTHS.get(text, text))
    except ValueError:
        raise BanditError(f"the feature '{feature.name}' is not a number") from None
    if abs(number) > 1e15 or abs(number - feature.mean) > 1e6 * feature.scale:
        raise BanditError(f"the feature '{feature.name}' is too large")
    return (number - feature.mean) / feature.scale


def standardised_list(feature, value):
    def refusal(cause):
        return BanditError(f"the feature '{feature.name}' {cause}")

    if not isinstance(value, list | tuple | np.ndarray):
        text = spelling(value).strip()
        if text.lower() in NO_NUMBER:
            return [0.0] * len(feature.means)
        if "..." in text:
            raise refusal("has '...'")
        value = text[1:-1].replace(",", " ").split() if text[0] + text[-1] == "[]" else []
    if not len(value):
        raise refusal("is not a list of numbers")
    try:
        numbers = [as_float32(entry) for entry in value]
    except (TypeError, ValueError):
        raise refusal("has text or null in its list") from None
    if len(numbers) != len(feature.means):
        raise refusal("is a list whose length is not")
    vector = []
    for number, mean in zip(numbers, feature.means, strict=True):
        if math.isnan(number):
            raise refusal("has NaN in its list")
        if abs(number) > 1e15 or abs(number - mean) > 1e6 * feature.scale:
            raise refusal("is too large")
        vector.append((number - mean) / feature.scale + 0.0)
    return vector


def as_float32(entry):
    with np.errstate(over="ignore"):
        return float(np.float32(float(entry)))


def fit_list(lists):
    """The mean of each position, and the root of the positions' mean variance."""
    positions = [[as_float32(entry) for entry in position] for position in zip(*lists, strict=True)]
    variances = [statistics.pvariance(position) for position in positions]
    return [statistics.fmean(position) for position in positions], math.sqrt(statistics.fmean(variances))
