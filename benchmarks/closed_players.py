"""Those who choose in the closed loop: the default policy in two forms, and its peers. All draw 5% uniformly."""

import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import vowpalwabbit
from closed_worlds import START, Batch
from live_traffic import as_lines, drop

import banditlib

UNIFORM_SHARE = 0.05
MEAN_CLICK_SECONDS = 2.0
VW_SETTINGS = (
    "--epsilon 0",
    "--epsilon 0 -l 0.05",
    "--squarecb --gamma_scale 10 -l 0.05",
    "--squarecb --gamma_scale 100 -l 0.05",
    "--squarecb --gamma_scale 10 -l 0.01",
    "--squarecb --gamma_scale 10",
)


class Played(NamedTuple):
    batch: Batch
    places: np.ndarray
    propensities: np.ndarray
    clicks: np.ndarray

    def as_log(self) -> pd.DataFrame:
        batch, candidates = self.batch, self.batch.candidates
        return batch.features.reset_index(drop=True).assign(
            event_id=[f"e{time:.3f}" for time in batch.times],
            timestamp=START + batch.times,
            user_id=batch.users,
            item_id=np.array(candidates)[self.places],
            candidates=[candidates] * len(self.places),
            propensity=self.propensities,
            reward=self.clicks,
        )


def drawn(chances: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A place and its propensity for each row of chances, with the uniform share mixed in."""
    mixed = (1 - UNIFORM_SHARE) * chances / chances.sum(axis=1, keepdims=True) + UNIFORM_SHARE / chances.shape[1]
    places = (mixed.cumsum(axis=1) < rng.random((len(mixed), 1))).sum(axis=1).clip(max=chances.shape[1] - 1)
    return places, mixed[np.arange(len(places)), places]


class Player:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.rng = np.random.default_rng([seed, 1])

    def close(self) -> None:
        pass


class Best(Player):
    def choose(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        return drawn(1.0 * (batch.rates == batch.rates.max(axis=1, keepdims=True)), self.rng)

    def learn(self, played: Played) -> None:
        pass


class Thompson(Player):
    """Beta(1 + clicks, 20 + misses). It multiplies its counts by `discount` at each micro-batch."""

    def __init__(self, seed: int, discount: float) -> None:
        super().__init__(seed)
        self._discount = discount
        self._counts = np.zeros((2, 100))

    def choose(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        misses, clicks = self._counts[:, batch.pool]
        samples = self.rng.beta(1 + clicks, 20 + misses, batch.rates.shape)
        return drawn(1.0 * (samples == samples.max(axis=1, keepdims=True)), self.rng)

    def learn(self, played: Played) -> None:
        self._counts *= self._discount
        np.add.at(self._counts, (played.clicks, played.batch.pool[played.places]), 1)


class VowpalWabbit(Player):
    """It gets the user's id and the context only where they matter, which spares it their noise elsewhere."""

    def __init__(self, seed: int, settings: str) -> None:
        super().__init__(seed)
        self._learner = vowpalwabbit.Workspace(f"--cb_explore_adf -q ui --quiet --random_seed {seed} {settings}")

    def choose(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        actions = [f"|i {item}" for item in batch.candidates]
        visits = _shared_lines(batch)
        chances = {visit: self._learner.predict([visit, *actions]) for visit in set(visits)}
        return drawn(np.array([chances[visit] for visit in visits]), self.rng)

    def learn(self, played: Played) -> None:
        parsed = {}  # Without context, few events differ.
        for event in zip(_shared_lines(played.batch), *(part.tolist() for part in played[1:]), strict=True):
            if event not in parsed:
                visit, place, propensity, click = event
                actions = [f"|i {item}" for item in played.batch.candidates]
                actions[place] = f"0:{-click}:{propensity} {actions[place]}"
                parsed[event] = self._learner.parse([visit, *actions])
            self._learner.learn(parsed[event])
        for example in parsed.values():
            self._learner.finish_example(example)

    def close(self) -> None:
        self._learner.finish()


def _shared_lines(batch: Batch) -> list[str]:
    if batch.features.empty:
        return ["shared |u anyone"] * len(batch.users)
    visits = zip(batch.users, batch.features.to_numpy(), strict=True)
    return [f"shared |u anyone user{user} " + " ".join(map("{}:{}".format, "abc", row)) for user, row in visits]


def _ranked(model, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    candidates = batch.candidates
    features = batch.features.to_dict("records") or [None] * len(batch.users)
    decisions = [
        model.rank(user, candidates, features=own) for user, own in zip(batch.users.tolist(), features, strict=True)
    ]
    places = [candidates.index(decision.items[0]) for decision in decisions]
    return np.array(places), np.array([decision.probability for decision in decisions])


class InProcess(Player):
    """`Bandit`. Where there is context, a replay of the first micro-batch fits its scales."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._bandit = banditlib.Bandit(seed=seed)
        self._has_learnt = False

    def choose(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        return _ranked(self._bandit, batch) if self._has_learnt else drawn(np.ones(batch.rates.shape), self.rng)

    def learn(self, played: Played) -> None:
        names = list(played.batch.features)
        if names and not self._has_learnt:
            run = banditlib.replay(played.as_log(), config={"learn_from": "all", "table": {"user_features": names}})
            self._bandit = banditlib.Bandit(start_from=run, seed=self.seed)
        else:
            for record in played.as_log()[["user_id", "item_id", "reward", *names]].to_dict("records"):
                self._bandit.learn(record, record["reward"])
        self._has_learnt = True


class Job(Player):
    """The real `learn` at its defaults, with two streams, and a loaded model that is refreshed after each commit."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._scratch = tempfile.TemporaryDirectory()
        self._root = Path(self._scratch.name)
        sources = {name: {"folder": str(self._root / name)} for name in ("impressions", "rewards")}
        for name in sources:
            (self._root / name).mkdir()
        config = {"live": sources, "poll_seconds": 0.02}  # Its time is simulated, so this is no part of the delay.
        self._model = banditlib.load_model(banditlib.learn(config, self._root / "run", drain=True), seed=seed)
        self._stop = threading.Event()
        self._job = threading.Thread(
            target=banditlib.learn, args=(config, self._root / "run"), kwargs={"stop": self._stop}
        )
        self._job.start()
        self._coming = pd.DataFrame()  # Clicks.
        self._files: dict[str, int] = defaultdict(int)

    def choose(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        return _ranked(self._model, batch)

    def learn(self, played: Played) -> None:
        log = played.as_log()
        clicks = log.loc[log["reward"] > 0, ["event_id", "timestamp", "reward"]]
        clicks["timestamp"] += self.rng.exponential(MEAN_CLICK_SECONDS, len(clicks))
        clicks = pd.concat([self._coming, clicks])
        has_come = clicks["timestamp"] <= log["timestamp"].max()
        self._coming = clicks[~has_come]
        self._send("rewards", clicks[has_come])
        self._send("impressions", log.drop(columns="reward"))

    def _send(self, stream: str, messages: pd.DataFrame) -> None:
        self._files[stream] += 1
        drop(self._root / stream, self._files[stream], as_lines(messages))
        while not self._model.refresh():
            assert self._job.is_alive()
            time.sleep(0.02)

    def close(self) -> None:
        self._stop.set()
        self._job.join()
        self._scratch.cleanup()
