"""The default policy in a closed loop, beside Thompson sampling and Vowpal Wabbit with the same delay.

python benchmarks/closed_loop.py [worlds|rewards|speed]... [--world NAME]... [--only default|peers] [--wait SECONDS]

Each player learns a micro-batch when it ends, as `learn` does if clicks come in seconds. --wait holds each back longer.
In the world "fresh" the default policy is the real `learn` and a loaded model, unless there is a --wait.
"""

import argparse
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import closed_rewards
import numpy as np
import pandas as pd
import vowpalwabbit
from closed_players import VW_SETTINGS, Best, InProcess, Job, Played, Thompson, VowpalWabbit
from closed_worlds import WORLDS
from common import hardware

import banditlib

DISCOUNTS = (1.0, 0.95, 0.8, 0.5)
DEAD_SHARE = 0.1


def play(world: str, wait: float, make_player, seed: int) -> dict[str, float]:
    player, outcomes = make_player(seed), np.random.default_rng([seed, 2])
    waiting: deque[Played] = deque()
    earned = by_chance = decisions = 0.0
    squared_weights = np.zeros(2)  # For judging random choice, and always the second best.
    dead_item_decisions, knows_of_death = 0, False
    for batch in WORLDS[world](np.random.default_rng(seed)):
        places, propensities = player.choose(batch)
        rates = batch.rates[np.arange(len(places)), places]
        earned += rates.sum()
        by_chance += batch.rates.mean(axis=1).sum()
        decisions += len(places)
        is_second_best = places == np.argsort(batch.rates, axis=1)[:, -2]
        squared_weights += [np.square(chance / propensities).sum() for chance in (1 / len(batch.pool), is_second_best)]
        if knows_of_death and (rates == 0).mean() >= DEAD_SHARE:
            dead_item_decisions += len(places)
        waiting.append(Played(batch, places, propensities, (outcomes.random(len(rates)) < rates).astype(int)))
        while waiting and waiting[0].batch.times[-1] <= batch.times[-1] - wait:
            knows_of_death |= (waiting[0].batch.rates == 0).any()
            player.learn(waiting.popleft())
    player.close()
    for_random, for_second = decisions / squared_weights
    return {"score": earned / by_chance, "random": for_random, "second": for_second, "dead": dead_item_decisions}


def compare(world: str, options: argparse.Namespace, pool: ProcessPoolExecutor) -> None:
    def results(make_player, seeds=options.seeds) -> pd.DataFrame:
        return pd.DataFrame(pool.map(partial(play, world, options.wait, make_player), seeds))

    scores = {}
    if options.only != "default":
        by_discount = {own: results(partial(Thompson, discount=own))["score"] for own in DISCOUNTS}
        discount = max(by_discount, key=lambda own: by_discount[own].mean())
        scores[f"Thompson, discount {discount}"] = by_discount[discount]
        tries = [
            pool.submit(play, world, options.wait, partial(VowpalWabbit, settings=own), options.seeds[0])
            for own in VW_SETTINGS
        ]
        settings = VW_SETTINGS[np.argmax([one.result()["score"] for one in tries])]
        scores[f"Vowpal Wabbit {settings}"] = results(partial(VowpalWabbit, settings=settings))["score"]
    peers = list(scores.values())
    if options.only != "peers":
        ours = results(Job if world == "fresh" and not options.wait else InProcess)
        scores["default"] = ours["score"]
    unspread = results(Best)
    scores["always the best"] = unspread["score"]

    print(f"\n{world}: the true click rate over that of random choice, by seed")
    table = pd.DataFrame(scores).set_axis(options.seeds).T
    print(table.assign(mean=table.mean(axis=1)).to_string(float_format="{:.3f}".format), flush=True)
    if options.only != "peers":
        for key, policy in (("random", "random choice"), ("second", "the second best")):
            shares = f"{ours[key].mean():.2%}, and {unspread[key].mean():.2%} if nothing is spread"
            print(f"The effective share of the log for judging {policy}: {shares}")
        if world == "sold_out":
            print(f"Decisions with the dead item at 10% or more, after its first learnt misses: {list(ours['dead'])}")
        if peers:
            best = max(peers, key=np.mean)
            worst = (ours["score"] / np.max(peers, axis=0)).min()
            print(f"Over the best peer: {ours['score'].mean() / best.mean():.3f}, and {worst:.3f} on the worst seed")


def speed(decisions: int = 20_000, turns: int = 5) -> None:
    """Ranking 20 candidates for one of 1,000 users, and learning the outcome."""
    candidates = [f"item-{item}" for item in range(20)]
    draws = np.random.default_rng(0).random((decisions, 2)).tolist()
    bandit = banditlib.Bandit(seed=0)
    peer = vowpalwabbit.Workspace("--cb_explore_adf -q ui --quiet --epsilon 0.05")

    def ours() -> None:
        for number, (_, click) in enumerate(draws):
            decision = bandit.rank(f"user-{number % 1_000}", candidates)
            bandit.learn(decision, click < 0.05)

    def theirs() -> None:
        for number, (draw, click) in enumerate(draws):
            lines = [f"shared |u user-{number % 1_000}", *(f"|i {item}" for item in candidates)]
            chances = peer.predict(lines)
            place = 0
            while place < len(chances) - 1 and (draw := draw - chances[place]) >= 0:
                place += 1
            lines[1 + place] = f"0:{-(click < 0.05)}:{chances[place]} {lines[1 + place]}"
            peer.learn(lines)

    def microseconds(loop) -> float:
        started = time.perf_counter()
        loop()
        return (time.perf_counter() - started) / decisions * 1e6

    ours()
    own, peers = np.median([(microseconds(ours), microseconds(theirs)) for _ in range(turns)], axis=0)
    print(f"\nRank and learn: Bandit {own:.0f} µs, Vowpal Wabbit from text {peers:.0f} µs, {peers / own:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["worlds", "rewards", "speed"])
    parser.add_argument("--world", action="append", choices=WORLDS)
    parser.add_argument("--only", choices=("default", "peers"))
    parser.add_argument("--wait", type=float, default=0.0)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    options = parser.parse_args()
    print(hardware())
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for world in (options.world or WORLDS) if "worlds" in options.parts else ():
            compare(world, options, pool)
        if "rewards" in options.parts:
            closed_rewards.report(options.seeds, pool)
    if "speed" in options.parts:
        speed()


if __name__ == "__main__":
    main()
