"""Numbers with a decimal comma or thousands marks. Babel says how each may be read."""

import re
from enum import IntEnum
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.formats.table.values import as_mask, cast_whole, contains_bytes, matching

_LOCALES = {".": ("en_US", "en_IN"), ",": ("de_DE",)}  # By decimal mark.
_OTHER_MARK = {".": ",", ",": "."}
_SPACES = " '’\xa0\u202f\u2009"  # Thousands marks that are never decimal marks.
_SIGN = "^[-+−]?"
_EXPONENT = r"([eE][-+]?\d+)?$"
_MARKED = rf"{_SIGN}[.,]?\d[\d.,{_SPACES}]*{_EXPONENT}"
_PLAIN = rf"{_SIGN}(\d+\.?\d*|\.\d+){_EXPONENT}"
_FULL_WIDTH = r"^[-+.,]*[\x{ff0b}-\x{ff19}][-+.,\x{ff0b}-\x{ff19}]*$"
_POINT_OR_THOUSANDS = rf"{_SIGN}[1-9]\d{{0,2}}\.\d{{3}}$"


class Marks(IntEnum):
    """What a text shows of its decimal mark."""

    TEXT = 0  # It is no number.
    WHOLE = 1  # 950
    POINT = 2  # 0.25
    POINT_OR_THOUSANDS = 3  # 1.200
    COMMA_OR_THOUSANDS = 4  # 1,200
    GROUPED = 5  # 1 200
    GROUPED_POINT = 6  # 1,250.50
    COMMA = 7  # 0,25 and 1.250,50


def marks_of(text: pa.Array) -> np.ndarray:
    """One of `Marks` for each text."""
    all_plain = cast_whole(text, pa.float64()) is not None
    plain = as_mask(text.is_valid()) if all_plain else matching(text, _PLAIN)
    marks = np.where(plain, Marks.WHOLE, Marks.TEXT).astype(np.uint8)
    if contains_bytes(text, b"."):
        point_at = pc.find_substring(text, ".").fill_null(-1).to_numpy()
        marks[plain & (point_at >= 0)] = Marks.POINT
        three_decimals = np.flatnonzero(pc.binary_length(text).fill_null(0).to_numpy() - point_at == 4)
        marks[three_decimals[matching(text.take(three_decimals), _POINT_OR_THOUSANDS)]] = Marks.POINT_OR_THOUSANDS

    others = np.flatnonzero(~plain)
    narrow = _narrowed(text.take(others))
    is_marked = matching(narrow, _MARKED)
    shapes = _shapes(narrow.filter(is_marked)).dictionary_encode()
    marks_of_shapes = np.array([_marks_of_shape(shape) for shape in shapes.dictionary.to_pylist()], np.uint8)
    marks[others[is_marked]] = marks_of_shapes[shapes.indices.to_numpy()]
    return marks


def respelt(text: pa.Array, rows: np.ndarray, decimal: str) -> pa.Array:
    """The numbers in these rows without thousands marks, and with a point for their decimal mark."""
    if not rows.any():
        return text
    ungrouped = pc.replace_substring_regex(_narrowed(text), f"[{_OTHER_MARK[decimal]}{_SPACES}]", "")
    return pc.if_else(rows, pc.replace_substring(ungrouped, decimal, "."), text)


def unmarked(text: pa.Array) -> pa.Array:
    """The numbers that have one reading, respelt."""
    marks = marks_of(text)
    text = respelt(text, (marks == Marks.GROUPED) | (marks == Marks.GROUPED_POINT), ".")
    return respelt(text, marks == Marks.COMMA, ",")


def _narrowed(text: pa.Array) -> pa.Array:
    """Full-width digits, as East Asian keyboards type them, become plain ones."""
    is_wide = matching(text, _FULL_WIDTH)
    return pc.if_else(is_wide, pc.utf8_normalize(text, "NFKC"), text) if is_wide.any() else text


def _shapes(text: pa.Array) -> pa.Array:
    """Each number with ones for digits, so that Babel has few to judge. A leading zero, which groups nothing, is z."""
    text = pc.replace_substring_regex(text, rf"{_SIGN}|[eE].*", "")
    text = pc.replace_substring_regex(text, "^0", "z")
    text = pc.replace_substring_regex(text, r"\d{5,}", "11111")
    return pc.replace_substring_regex(text, r"\d", "1")


@lru_cache(4096)
def _marks_of_shape(shape: str) -> Marks:
    shape = re.sub("^[.,]", r"z\g<0>", shape).replace("z", "0")
    with_point, with_comma = _is_number(shape, "."), _is_number(shape, ",")
    if with_point and with_comma:
        return Marks.COMMA_OR_THOUSANDS if "," in shape else Marks.GROUPED
    if with_point:
        return Marks.GROUPED_POINT
    return Marks.COMMA if with_comma else Marks.TEXT


def _is_number(shape: str, decimal: str) -> bool:
    from babel.numbers import NumberFormatError, parse_decimal  # Plain numbers do without its import.

    grouped = re.sub(f"[{_SPACES}]", _OTHER_MARK[decimal], shape)
    if grouped != shape and _OTHER_MARK[decimal] in shape:  # It would have two kinds of thousands mark.
        return False
    for locale in _LOCALES[decimal]:
        try:
            parse_decimal(grouped, locale, strict=True)
        except NumberFormatError:
            continue
        return True
    return False
