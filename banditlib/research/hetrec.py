"""LastFM and Delicious (section 4.3): the HetRec 2011 files, and the protocols of finding a liked item in a pool."""

import csv
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from threadpoolctl import threadpool_limits

from banditlib.config import Config
from banditlib.core.errors import BanditError, is_passing
from banditlib.core.events import Events, Items
from banditlib.learning.local import LocalRun
from banditlib.research.dataset import (
    Dataset,
    PolicyResult,
    TrialResult,
    chosen_payoffs,
    numbered_ids,
    running_total,
    simulated_events,
)

COMPONENTS = 25
HOME = "https://grouplens.org/datasets/hetrec-2011/"

RIVAL = "linucb"  # The paper counts the users who do better or worse than with this policy.


class Release(NamedTuple):
    """The files and columns of one data set."""

    title: str
    folder: str
    item: str
    likes_file: str
    tags_file: str
    tag_weight: str | None  # Without one, each row counts once.

    @property
    def advice(self) -> str:
        return f"unzip hetrec2011-{self.folder}-2k.zip from {HOME} and pass its folder as --data"


LASTFM = Release("LastFM", "lastfm", "artistID", "user_artists.dat", "user_taggedartists.dat", None)
DELICIOUS = Release(
    "Delicious", "delicious", "bookmarkID", "user_taggedbookmarks.dat", "bookmark_tags.dat", "tagWeight"
)


class Likes(NamedTuple):
    """The distinct (user, item) pairs with payoff 1, both numbered from 0, and each item's features."""

    user: np.ndarray
    item: np.ndarray
    features: np.ndarray


def read_likes(release: Release, folder: Path | None, components: int = COMPONENTS) -> Likes:
    if folder is None:
        raise BanditError(f"this experiment needs {release.likes_file}; {release.advice}")
    if (folder / release.folder).is_dir():
        folder /= release.folder
    pairs = _read_table(release, folder / release.likes_file, ["userID", release.item]).drop_duplicates()
    weight = [release.tag_weight] if release.tag_weight else []
    tags = _read_table(release, folder / release.tags_file, [release.item, "tagID", *weight])

    user, _ = pd.factorize(pairs["userID"], sort=True)
    item, item_ids = pd.factorize(pairs[release.item], sort=True)
    tags = tags[tags[release.item].isin(item_ids)]
    tag, tag_ids = pd.factorize(tags["tagID"], sort=True)
    if min(len(item_ids), len(tag_ids)) <= components:
        raise BanditError(
            f"{folder / release.tags_file} covers {len(item_ids)} items with {len(tag_ids)} tags, too few for "
            f"{components} features; {release.advice}"
        )
    counts = tags[release.tag_weight].to_numpy(float) if release.tag_weight else np.ones(len(tags))
    tagged_item = item_ids.get_indexer(tags[release.item])
    tag_counts = sparse.csr_matrix((counts, (tagged_item, tag)), shape=(len(item_ids), len(tag_ids)))
    return Likes(user, item, _features(tag_counts, components))


def _read_table(release: Release, path: Path, columns: list[str]) -> pd.DataFrame:
    try:
        table = pd.read_csv(path, sep="\t", usecols=columns, dtype=np.int64, quoting=csv.QUOTE_NONE, encoding="latin-1")
    except OSError as error:
        if is_passing(error):
            raise
        raise BanditError(f"cannot read {path}: {error.strerror}; {release.advice}") from None
    except (ValueError, OverflowError):
        table = pd.DataFrame()
    if table.empty:
        raise BanditError(
            f"{path} should have a header and whole numbers in the tab-separated columns {', '.join(columns)}; "
            f"{release.advice}"
        )
    return table


def _features(tag_counts: sparse.csr_matrix, count: int) -> np.ndarray:
    with threadpool_limits(1):  # With more threads the rounding depends on the number of cores.
        weights = TfidfTransformer().fit_transform(tag_counts)
        components = PCA(count, svd_solver="arpack", random_state=0).fit_transform(weights)
    return np.ascontiguousarray(components)


class HetRec(Dataset):
    release: ClassVar[Release]

    pool_size: int = Field(25, ge=2, le=1_000)
    protocol: Literal["online", "warm-start"] = "online"

    def load(self, folder: Path | None) -> Likes:
        return read_likes(self.release, folder)

    def measure(self, loaded: Likes, config: Config) -> TrialResult:
        items = Items(numbered_ids(len(loaded.features)), loaded.features)
        protocol = self._online if self.protocol == "online" else self._warm_start
        events, policies = protocol(loaded, items, config, np.random.default_rng(config.seed[0]))
        return TrialResult(events, f"{self.release.title} (HetRec 2011)", policies)

    def draw_pools(self, likes: Likes, rows: np.ndarray, among: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each of these likes, its item and others from `among` that the user does not like, shuffled."""
        users = likes.user[rows]
        likes_among = np.bincount(likes.user, np.isin(likes.item, among))  # By user.
        if not len(rows) or len(among) - likes_among[users].max() < self.pool_size - 1:
            raise BanditError(f"{self.release.likes_file} has too few users or items for pools of {self.pool_size}")
        item_count = len(likes.features)
        liked_pairs = likes.user * item_count + likes.item  # One number for each (user, item).
        pools = np.tile(likes.item[rows, None], self.pool_size)
        for place in range(1, self.pool_size):
            waiting = np.arange(len(rows))
            while len(waiting):
                drawn = rng.choice(among, len(waiting))
                pools[waiting, place] = drawn
                repeated = (pools[waiting, :place] == drawn[:, None]).any(axis=1)
                liked = np.isin(users[waiting] * item_count + drawn, liked_pairs, kind="table")
                waiting = waiting[repeated | liked]
        return rng.permuted(pools, axis=1)

    def _online(
        self, likes: Likes, items: Items, config: Config, rng: np.random.Generator
    ) -> tuple[int, dict[str, PolicyResult]]:
        """Every like is one event, in random order."""
        rows = rng.permutation(len(likes.user))
        events = self._draw_events(likes, rows, np.arange(len(items.ids)), rng)
        rewards = _play(LocalRun(config, items), events)
        activity = np.bincount(events.user)
        busiest_first = np.argsort(-activity, kind="stable")
        active = busiest_first[: (len(activity) + 1) // 2]
        policies = {label: self._over_random("reward_ratio", reward) for label, reward in rewards.items()}
        if RIVAL in rewards:
            for label in rewards.keys() - {RIVAL}:
                lead = np.bincount(events.user, rewards[label] - rewards[RIVAL])[active]
                policies[label].values["active_users_ahead"] = float(np.mean(lead > 0))
                policies[label].values["active_users_behind"] = float(np.mean(lead < 0))
        return len(events), policies

    def _warm_start(
        self, likes: Likes, items: Items, config: Config, rng: np.random.Generator
    ) -> tuple[int, dict[str, PolicyResult]]:
        """The gain on (U₂, V₂) from having also met (U₁, V₂), after training on everyone's likes in V₁."""
        in_u2 = _random_half(likes.user.max() + 1, rng)
        in_v2 = _random_half(len(items.ids), rng)
        order = rng.permutation(len(likes.user))
        by_u2 = in_u2[likes.user[order]]
        of_v2 = in_v2[likes.item[order]]
        common = self._draw_events(likes, order[~of_v2], np.flatnonzero(~in_v2), rng)
        bridge = self._draw_events(likes, order[of_v2 & ~by_u2], np.flatnonzero(in_v2), rng)
        test = self._draw_events(likes, order[of_v2 & by_u2], np.flatnonzero(in_v2), rng)
        # One segment of training in both runs, so that the events they share also share their random draws.
        both = Events.concatenate([common, bridge])
        both.position[:] = np.arange(len(both))
        cold = _play(_trained(config, items, common), test)
        warm = _play(_trained(config, items, both), test)
        return len(test), {label: self._over_random("warm_start_gain", warm[label] - cold[label]) for label in cold}

    def _draw_events(self, likes: Likes, rows: np.ndarray, among: np.ndarray, rng: np.random.Generator) -> Events:
        pools = self.draw_pools(likes, rows, among, rng)
        payoffs = pools == likes.item[rows, None]
        return simulated_events(likes.user[rows], pools, payoffs, noise=np.zeros(len(rows)))

    def _over_random(self, metric: str, rewards: np.ndarray) -> PolicyResult:
        """The reward so far, in units of what uniform choices would earn on average."""
        counts, totals = running_total(rewards)
        ratios = totals * self.pool_size / counts
        return PolicyResult({metric: ratios[-1]}, counts, ratios)


class LastFM(HetRec):
    release: ClassVar[Release] = LASTFM


class Delicious(HetRec):
    release: ClassVar[Release] = DELICIOUS


def _random_half(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(count) % 2 == 1


def _trained(config: Config, items: Items, training: Events) -> LocalRun:
    run = LocalRun(config, items)
    run.feed(training)
    return run


def _play(run: LocalRun, events: Events) -> dict[str, np.ndarray]:
    return {label: chosen_payoffs(events, choice) for label, choice in run.feed(events).choice.items()}
