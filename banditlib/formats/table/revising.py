"""Letting an encoding grow and change. docs/reference/features.md gives the rules."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.carrying import Carry, Revision
from banditlib.core.encoding import Categorical, Encoding, Feature, Numeric, Side, Words, places_taken, unfitted
from banditlib.core.errors import BanditError
from banditlib.core.extras import names_after
from banditlib.core.notices import Code
from banditlib.formats.table.catalogue import ListedItems
from banditlib.formats.table.columns import FEATURE, fold
from banditlib.formats.table.encoding import with_categories
from banditlib.formats.table.features import Columns, Encoder, check_widths_of, fit_features, width
from banditlib.formats.table.lists import holds_lists
from banditlib.formats.table.offers import fit_offers, offer_width
from banditlib.formats.table.settings import TableSettings

SAMPLE_ROWS = 4_096
_LEAST_ROWS, _MOST_LEAST_ROWS = 512, 2_048  # With fewer, a model would lose too much of what it has learnt.
_GROWTH, _LEAST_GAP, _LAST_GAP = 4, 64, 16_000  # Of the events between two fits.
_SURE_OF_KINDS = 1_024  # From this gap on, a feature keeps its kind.
_MANY = 1 / 8  # Of the values that a feature was fitted on, at most 1/64 are far.
_WIDTH_STEP = 16  # Each width of the context is compiled anew, so it has spare places.
_MOST_CONTEXT_VALUES = 2**22

Fitter = Callable[[Columns, TableSettings], tuple[Feature, ...]]


class Sample(NamedTuple):
    """Values as they were sent."""

    rows: int
    users: Columns
    candidates: Columns  # Those of all rows, one after another.


def with_named(encoding: Encoding, users: Sequence[str], candidates: Sequence[str]) -> Encoding:
    """Each name that it lacks becomes an unfitted feature. That changes no vector."""
    grown = encoding.model_copy(
        update={
            "user_columns": _with_unfitted(encoding.user_columns, users),
            "candidate_columns": _with_unfitted(encoding.candidate_columns, candidates),
        }
    )
    has_nothing_to_lose = encoding.user_features == 1 and not encoding.candidate_features
    return grown.model_copy(update={"refit_after": 1}) if grown != encoding and has_nothing_to_lose else grown


def of_other_kind(features: Sequence[Feature], settings: TableSettings) -> list[str]:
    """The names of those that the settings call categorical or words, and that were fitted otherwise."""
    kinds = dict.fromkeys(map(fold, settings.categorical), Categorical) | dict.fromkeys(
        map(fold, settings.words), Words
    )
    return [one.name for one in features if places_taken(one) and kinds.get(fold(one.name), type(one)) is not type(one)]


def with_refit_soon(encoding: Encoding) -> Encoding:
    return encoding.model_copy(update={"refit_after": min(encoding.refit_after or _MOST_LEAST_ROWS, _MOST_LEAST_ROWS)})


def _with_unfitted(features: Sequence[Feature], names: Sequence[str]) -> tuple[Feature, ...]:
    known = {fold(feature.name) for feature in features}
    return (*features, *(unfitted(name) for name in names if fold(name) not in known))


def adaptable(encoding: Encoding, settings: TableSettings, sides: Collection[Side]) -> set[str]:
    """The numeric features, and those that could take a further category. The unfitted ones are among them."""
    features = [one for side in sides for one in encoding.columns_of(side)]
    with_room = {
        one.name for one in features if isinstance(one, Categorical) and len(one.categories) < settings.max_categories
    }
    return with_room | {one.name for one in features if isinstance(one, Numeric)}


def is_refit_due(encoding: Encoding, events: int) -> bool:
    """`events` have come since it was made."""
    return encoding.refit_after is not None and events >= encoding.refit_after


def rows_needed(encoding: Encoding) -> int:
    """To add a feature or a category between two fits."""
    least = min(max(2 * encoding.user_features, _LEAST_ROWS), _MOST_LEAST_ROWS)
    return least if encoding.refit_after is None else min(least, max(encoding.refit_after // _GROWTH, 1))


def revise(
    encoding: Encoding, sample: Sample, settings: TableSettings, events: int, sides: Collection[Side]
) -> Revision | None:
    """Of those `sides` that are "user" or "candidate". `events` have come since the encoding was made."""
    refits = is_refit_due(encoding, events)
    may_change_kind = refits and (encoding.refit_after or 0) <= _SURE_OF_KINDS
    users, candidates = encoding.user_columns, encoding.candidate_columns
    if "user" in sides:
        users = _revised(users, sample.users, fit_features, settings, refits, may_change_kind)
    if "candidate" in sides:
        candidates = _revised(candidates, sample.candidates, fit_offers, settings, refits, may_change_kind)
    before, after = (*encoding.user_columns, *encoding.candidate_columns), (*users, *candidates)
    if not any(map(places_taken, after)) or (after == before and not refits):
        return None

    gap = encoding.refit_after
    if refits:
        gap = None if (gap or 0) >= _LAST_GAP else max(_GROWTH * events, _LEAST_GAP)
    elif any(map(_is_fitted_anew, before, after)):
        gap = gap or _LAST_GAP  # Those values may be untypical too.
    user_width = encoding.user_features
    if width(users) > user_width:
        user_width = -(-width(users) // _WIDTH_STEP) * _WIDTH_STEP
    widths = {"user_features": user_width, "candidate_features": offer_width(candidates)}
    new = encoding.model_copy(
        update={"user_columns": users, "candidate_columns": candidates, "refit_after": gap} | widths
    )
    if encoding.centres is not None:
        centres = Carry.between(encoding, new, "user").applied(np.array(encoding.centres))
        new = new.model_copy(update={"centres": tuple(map(tuple, centres.tolist()))})
    keeps_contexts = "user" not in sides or (users == encoding.user_columns and not refits)
    return Revision(encoding, new, _contexts(new, sample, 0 if keeps_contexts else sample.rows))


def _is_fitted_anew(old: Feature, new: Feature) -> bool:
    only_grew = isinstance(old, Categorical) and isinstance(new, Categorical) and bool(old.categories)
    return old != new and not only_grew


def _contexts(encoding: Encoding, sample: Sample, rows: int) -> np.ndarray:
    rows = min(rows, SAMPLE_ROWS, _MOST_CONTEXT_VALUES // encoding.user_features)
    taken = np.linspace(0, sample.rows - 1, rows).astype(np.int64)
    encoder = Encoder.of(encoding, "user")
    columns, _ = encoder.read({key: column.take(taken) for key, column in sample.users.items()})
    return encoder.encode_columns(columns, rows, np.float32)


def with_items(encoding: Encoding, catalogue: ListedItems, settings: TableSettings) -> Encoding:
    """With the table's new columns and categories. One that was fitted on few items is fitted again as they grow."""
    count, earlier = len(catalogue.ids), encoding.listed_items
    refits = earlier is not None and earlier < SAMPLE_ROWS and count >= _GROWTH * earlier
    features = _with_unfitted(encoding.item_columns, names_after(FEATURE, list(catalogue.columns)))
    settings = with_categories(settings, catalogue.categories)
    features = _revised(features, catalogue.columns_for(features), fit_features, settings, refits, False, of_items=True)
    if [one for one in features if places_taken(one)] == [one for one in encoding.item_columns if places_taken(one)]:
        return encoding
    listed = count if refits or not encoding.item_columns else earlier
    return encoding.model_copy(
        update={"item_columns": features, "item_features": width(features), "listed_items": listed}
    )


def _revised(
    features: Sequence[Feature],
    columns: Columns,
    fit: Fitter,
    settings: TableSettings,
    refits: bool,
    may_change_kind: bool,
    of_items: bool = False,
) -> tuple[Feature, ...]:
    """A feature whose values cannot be fitted, or would pass a limit, stays as it is. Notices then count them."""
    revised, misfits = list(features), of_other_kind(features, settings)
    misfits += [one.name for one in features if not of_items and _fits_badly(one, columns[FEATURE + one.name])]
    for place, old in enumerate(features):
        key = FEATURE + old.name
        column = columns[key]
        if column.null_count == len(column):
            continue
        is_open = may_change_kind or not places_taken(old) or old.name in misfits
        if not is_open and isinstance(old, Words):
            continue
        with suppress(BanditError):
            new = old
            if isinstance(old, Categorical) and not is_open:
                new = _with_categories(old, columns, settings, refits, least_count=1 if of_items else 2)
            elif is_open or refits:
                (fresh,) = fit({key: column}, settings)
                new = fresh if is_open or _can_replace(old, fresh) else old
            if isinstance(old, Categorical) and isinstance(new, Categorical) and is_open:
                new = _joined(new.categories, old, settings)
            check_widths_of([*revised[:place], new, *revised[place + 1 :]])
            revised[place] = new
    return tuple(revised)


def _fits_badly(feature: Feature, column: pa.Array) -> bool:
    """Whether most of these values are of another kind, or many are far from the mean."""
    encoder, given = Encoder([feature]), len(column) - column.null_count
    read, faults = encoder.read({FEATURE + feature.name: column})
    far = sum(notice.events for notice in encoder.notices(read) if notice.code == Code.FAR_FEATURE)
    return bool(far > _MANY * given or any(fault.rows.sum() > given / 2 for fault in faults))


def _can_replace(old: Feature, fresh: Feature) -> bool:
    """A number that was constant in the sample has no scale to give."""
    is_constant = isinstance(fresh, Numeric) and fresh.scale == 1.0
    return type(fresh) is type(old) and places_taken(fresh) == places_taken(old) and not is_constant


def _with_categories(
    old: Categorical, columns: Columns, settings: TableSettings, refits: bool, least_count: int
) -> Categorical:
    """At a refit the commonest values may push others out. Otherwise new ones only take the room that is left."""
    key = FEATURE + old.name
    column = columns[key]
    if holds_lists(column):
        return old
    is_placed = Encoder([old]).encode_columns(columns, len(column), np.bool_)[:, 1:]
    unplaced = column.filter(~is_placed.any(axis=1)).drop_null()
    tally = pc.value_counts(unplaced)
    recurring = tally.field("values").filter(pc.greater_equal(tally.field("counts"), least_count))
    unplaced = unplaced.filter(pc.is_in(unplaced, recurring))
    in_use = [old.categories[place] for place in np.flatnonzero(is_placed.any(axis=0))]
    kept = in_use if refits else old.categories
    room = settings.max_categories - len(kept)
    if room <= 0 or not len(unplaced):
        return old
    as_categories = settings.model_copy(update={"categorical": (old.name,), "words": (), "max_categories": room})
    (fresh,) = fit_features({key: unplaced}, as_categories)
    assert isinstance(fresh, Categorical)
    return _joined([*kept, *fresh.categories], old, settings)


def _joined(first: Sequence[str], old: Categorical, settings: TableSettings) -> Categorical:
    """These categories, and as many of the old ones as there is room for."""
    categories = list(dict.fromkeys([*first, *old.categories]))[: max(settings.max_categories, len(first))]
    return Categorical(name=old.name, categories=tuple(sorted(categories)))
