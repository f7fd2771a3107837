"""The text of `--cb_adf`: a `shared` line, a line for each candidate, and an empty line."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from banditlib.core.notices import Notice
from banditlib.formats.records import Duplicates
from banditlib.formats.table.columns import Raw, Wanted
from banditlib.formats.table.text import split_lines
from banditlib.formats.vw.decisions import (
    COST,
    EXAMPLE_TAG,
    INDEX,
    PROBABILITY,
    TAG,
    Decision,
    Decisions,
    Values,
    as_rows,
    id_names,
)

_WORDS = "words"  # The name of the features without a value, if their namespace has none.


def is_cb_adf(start: str) -> bool:
    return bool(re.match(r"\s*+(shared\s++[^\s|]*+\||(\d++:[^\s:]++:[^\s:]++\s++[^\s|]*+)?\|\S*+\s)", start))


def read_cb_adf(
    blocks: Iterable[tuple[int, str]], path: str, name: str, wanted: Wanted
) -> Iterator[Raw | Duplicates | Notice]:
    for decisions in _by_block(blocks):
        for decision in decisions:
            _settle_tags(decision.candidates)
        if decisions:
            yield from as_rows(Decisions.of(decisions), path, name, wanted, None)


def _settle_tags(candidates: list[Values]) -> None:
    """A tag often names the example. It is an id only if each candidate has its own, and no feature called `id`."""
    tags = {candidate[TAG] for candidate in candidates if TAG in candidate}
    has_ids = any(id_names(list(candidate.keys() - {TAG})) for candidate in candidates)
    if has_ids or len(tags) < len(candidates):
        for candidate in candidates:
            if TAG in candidate:
                candidate[EXAMPLE_TAG] = candidate.pop(TAG)


def _by_block(blocks: Iterable[tuple[int, str]]) -> Iterator[list[Decision]]:
    decision = None
    for first_line, block in blocks:
        finished = []
        for number, line in enumerate(split_lines(block), first_line):
            if decision and (not line.strip() or line.startswith("shared")):
                finished.append(decision)
                decision = None
            if line.strip():
                decision = decision or Decision(number, {}, {}, [])
                _add_line(decision, line)
        yield finished
    yield [decision] if decision else []


def _add_line(decision: Decision, line: str) -> None:
    head, *namespaces = line.split("|")
    features: Values = {}
    for namespace in namespaces:
        _add_namespace(features, namespace)
    words = head.split()
    if words[:1] == ["shared"]:
        decision.shared.update(features)
        return
    for word in words:
        if word.count(":") == 2:
            _, cost, probability = word.split(":")
            is_second = INDEX in decision.fields  # The row is then rejected, as it shows no one item.
            decision.fields.update(
                {INDEX: -1 if is_second else len(decision.candidates), COST: cost, PROBABILITY: probability}
            )
        else:
            features[TAG] = word.removeprefix("'")
    decision.candidates.append(features)


def _add_namespace(features: Values, text: str) -> None:
    """`name:number` is a number, and `name=value` a category, or tags if it recurs. All bare names are tags too."""
    words = text.split()
    namespace = words.pop(0).partition(":")[0] if words and not text[0].isspace() else ""
    prefix = f"{namespace}." if namespace else ""
    for word in words:
        name, colon, number = word.rpartition(":")
        with suppress(ValueError):
            if colon:
                features[prefix + name] = float(number)
                continue
        name, equals, value = word.partition("=")
        if equals and prefix + name in features:
            earlier = features[prefix + name]
            features[prefix + name] = [*earlier, value] if isinstance(earlier, list) else [earlier, value]
        elif equals:
            features[prefix + name] = value
        else:
            features.setdefault(namespace or _WORDS, []).append(word)
