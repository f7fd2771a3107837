"""Yahoo Today Module logs, R6A and R6B."""

from collections import Counter
from collections.abc import Generator, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import MAX_POOL_SIZE, Events, Items
from banditlib.core.notices import Code, Notice
from banditlib.core.times import MICROSECONDS
from banditlib.formats.clusters import FIT_EVENTS, assign_clusters, fit_centres
from banditlib.formats.lines import BLOCK_BYTES, Opener, line_blocks
from banditlib.formats.pools import distinct_pools, places_in_pools
from banditlib.formats.records import REJECT_TEXT_LENGTH, Parsed, Reject
from banditlib.formats.yahoo.line import DIALECTS, R6A, R6B, Article, BadLineError, Dialect, parse_article, parse_line
from banditlib.formats.yahoo.scan import Scan, scan

_ANONYMOUS = pa.array([""])
_DIALECT_LINES = 1_000


class YahooReader:
    """Reads one file. Users are left anonymous, for `assign_clusters`."""

    def __init__(self, name: str, dialect: Dialect | None = None) -> None:
        """Without a `dialect`, the start of the file decides it."""
        self.name = name
        self._dialect = dialect
        self._accepted = 0
        self._features: dict[str, tuple[float, ...]] = {}
        self._notices: Counter[tuple[str, str]] = Counter()

    @property
    def dialect(self) -> Dialect:
        return self._dialect or R6A

    def read(self, stream: Any, block_bytes: int = BLOCK_BYTES) -> Iterator[Parsed]:
        for first_line, block, ends in line_blocks(stream, self.name, block_bytes):
            if self._dialect is None and block.max() > ord(" "):
                self._dialect = _guess_dialect(block, ends)
            yield from self._read_block(first_line, block, ends)
        for (code, subject), events in sorted(self._notices.items()):
            yield Notice(code, subject, events)

    def first_contexts(self, stream: Any) -> np.ndarray:
        """The user features that clusters are fitted on, from a bounded start of the file."""
        contexts = []
        lines = 0
        for parsed in self.read(stream):
            if isinstance(parsed, Events):
                contexts.append(parsed.context)
                lines += len(parsed)
            elif isinstance(parsed, Reject):
                lines += 1
            if self._accepted >= FIT_EVENTS or lines >= 2 * FIT_EVENTS:
                break
        if not contexts:
            return np.empty((0, self.dialect.user_features), np.float32)
        return np.concatenate(contexts)[:FIT_EVENTS]

    def _read_block(self, first_line: int, block: np.ndarray, ends: np.ndarray) -> Iterator[Parsed]:
        found = scan(block, ends, self.dialect.user_features, self.dialect.valued)
        texts = [block[start:stop].tobytes() for start, stop in found.text_bounds.tolist()]
        articles = [_article_or_none(text, self.dialect) for text in texts]
        ids = sorted({article.id for article in articles if article})
        numbers = {id_: number for number, id_ in enumerate(ids)}
        # Unreadable texts become one item past the last, which sorts to the end of its pool.
        text_items = [numbers[article.id] if article else len(ids) for article in articles]
        item_of_text = np.array([*text_items, -1], np.int32)  # The scan's -1, for no text, stays -1.

        offsets, items, pool_numbers, repeats = distinct_pools(found.pool_offsets, item_of_text[found.pool_texts])
        sizes = np.diff(offsets)
        last_items = np.append(items, 0)[offsets[1:] - 1]  # The added entry gives an empty pool something to read.
        usable = ~repeats & (sizes <= MAX_POOL_SIZE) & (last_items < len(ids))
        pool = pool_numbers[found.pool]
        wanted = item_of_text[found.shown]
        places = places_in_pools(offsets, items, pool, wanted)
        accepted = usable[pool] & (places >= 0)
        for row in np.flatnonzero(~accepted).tolist():
            start = ends[row - 1] + 1 if row else 0
            text = block[start : ends[row]].tobytes()
            shown = yield from self._read_unusual(text, first_line + row, found, row)
            if shown is not None:
                accepted[row] = True
                wanted[row] = numbers[shown]
        rows = np.flatnonzero(accepted)
        if not len(rows):
            return

        yield from self._new_items(found, rows, articles)
        pool = pool[rows]
        places = places[rows]
        unusual = places < 0
        places[unusual] = places_in_pools(offsets, items, pool[unusual], wanted[rows[unusual]])
        yield Events(
            position=np.arange(self._accepted, self._accepted + len(rows)),
            time=found.seconds[rows] * MICROSECONDS,
            user=np.zeros(len(rows), np.int32),
            pool=pool,
            shown=places,
            reward=found.click[rows],
            propensity=1.0 / sizes[pool],
            context=found.context.take(rows, axis=0),
            user_ids=_ANONYMOUS,
            item_ids=pa.array([*ids, ""]),
            pool_offsets=offsets,
            pool_items=items,
        )
        self._accepted += len(rows)

    def _read_unusual(self, text: bytes, number: int, found: Scan, row: int) -> Generator[Reject, None, str | None]:
        """Reject a line, or put its head into `found` and return its shown article."""
        if not text.strip():
            return None
        try:
            line = parse_line(text, self.dialect)
        except BadLineError as bad:
            excerpt = text[:REJECT_TEXT_LENGTH].decode(errors="replace").rstrip()
            yield Reject(self.name, number, bad.reason, bad.detail, excerpt)
            return None
        found.seconds[row] = line.seconds
        found.click[row] = line.click
        found.context[row] = line.context
        if line.ignored_index:
            self._notices[Code.IGNORED_INDEX, "a user"] += 1
        return line.shown

    def _new_items(self, found: Scan, rows: np.ndarray, articles: list[Article | None]) -> Iterator[Items]:
        """The items that these accepted lines are the first to mention. Also counts what is odd about any."""
        pool_uses = np.bincount(found.pool[rows], minlength=len(found.pool_offsets) - 1)
        entry_uses = np.repeat(pool_uses, np.diff(found.pool_offsets))
        uses = np.bincount(found.pool_texts, entry_uses, len(articles))
        texts: Any = np.flatnonzero(uses)
        if len(rows) < len(found.pool):
            # A rejected line may have met a text first, and must not decide which features came first.
            texts = dict.fromkeys(found.pool_texts[entry_uses > 0].tolist())
        new = {}
        for text in texts:
            article = articles[text]
            assert article is not None
            if article.id not in self._features:
                self._features[article.id] = article.features
                new[article.id] = article.features
            if article.ignored_index:
                self._notices[Code.IGNORED_INDEX, f"article {article.id}"] += int(uses[text])
            if article.features != self._features[article.id]:
                self._notices[Code.FIRST_FEATURES_KEPT, article.id] += int(uses[text])
        if new:
            yield Items(pa.array(list(new)), np.array(list(new.values())))


def _guess_dialect(block: np.ndarray, ends: np.ndarray) -> Dialect:
    """Only R6A writes colons. Most of the first lines decide, so that a few bad ones cannot."""
    stop = ends[:_DIALECT_LINES][-1]
    lines = [line for line in block[:stop].tobytes().splitlines() if line.strip()]
    with_colon = sum(b":" in line for line in lines)
    return R6A if 2 * with_colon >= len(lines) else R6B


@lru_cache(maxsize=2**16)
def _article_or_none(text: bytes, dialect: Dialect) -> Article | None:
    try:
        return parse_article(text, dialect)
    except BadLineError:
        return None


def fit_encoding(name: str, opener: Opener, clusters: int) -> Encoding:
    """The dialect and user clusters of the file's start. If no line there is good, the centres are empty."""
    reader = YahooReader(name)
    with opener() as stream:
        context = reader.first_contexts(stream)
    return Encoding(
        item_features=max(reader.dialect.item_features, 1),  # An item without features has the single feature 1.
        user_features=reader.dialect.user_features,
        centres=fit_centres(context, clusters).tolist(),
        dialect=reader.dialect.name,
    )


def read_clustered(name: str, opener: Opener, encoding: Encoding) -> Iterator[Parsed]:
    """What the file holds, with each event's user replaced by the nearest cluster."""
    assert encoding.dialect is not None
    reader = YahooReader(name, DIALECTS[encoding.dialect])
    centres = np.array(encoding.centres)
    with opener() as stream:
        for parsed in reader.read(stream):
            if not isinstance(parsed, Events):
                yield parsed
            elif encoding.centres:
                yield assign_clusters(parsed, centres)
            else:
                raise BanditError(f"{name} starts with too many bad lines to fit user clusters on")
