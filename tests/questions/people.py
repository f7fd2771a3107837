"""Synthetic people who come back. Each has tastes of their own, and over everyone the items a and b are equal."""

import numpy as np
import pandas as pd

from tests.live.traffic import START

RATES = {"a": 0.1, "b": 0.1, "c": 0.04, "d": 0.04}
LOGGED = np.mean(list(RATES.values()))
SEEN = (1.0, 0.5)
POLICIES = {name: {"type": "fixed", "choice": f"always_{name}"} for name in "ab"}
CONFIG = {"policies": POLICIES, "table": {"uniform": True}}


def people_log(seed, events=100_000, users=5_000, sigma=1.5, carousel=False):
    """Activity is lognormal, and each user stays for a third of the time. With no `users` every visitor is new."""
    rng = np.random.default_rng([seed, events])
    slots = len(SEEN) if carousel else 1
    pages = events // slots
    activity = rng.lognormal(0, sigma, users or pages)
    user = rng.choice(users, pages, p=activity / activity.sum()) if users else np.arange(pages)
    seconds = 86_400 * (rng.uniform(0, 20, len(activity))[user] + rng.uniform(0, 10, pages))
    rates = np.array(list(RATES.values()))
    tastes = rng.beta(1, 1 / rates - 1, (len(activity), len(rates)))
    seen = np.column_stack([np.ones(len(activity)), rng.random(len(activity))])  # Some people scroll, and some do not.

    page, slot = np.divmod(np.arange(pages * slots), slots)
    user, item = user[page], rng.random((pages, len(rates))).argsort(axis=1)[page, slot]
    log = pd.DataFrame(
        {
            "timestamp": START + seconds[page].round(3),
            "user_id": np.char.add("u", user.astype(str)),
            "item_id": np.array(list(RATES))[item],
            "reward": 1 * (rng.random(len(page)) < tastes[user, item] * seen[user, slot]),
            "device": np.where(user % 4, "phone", "desktop"),
            "always_a": np.array(["a", "c"])[slot],
            "always_b": np.array(["b", "d"])[slot],
        }
    )
    log = log.assign(position=slot + 1) if carousel else log
    return log.sort_values("timestamp", kind="stable", ignore_index=True)


def favourites_log(seed, by, share=0.9, events=20_000, items=4):
    """The logger shows each segment, user or hour its own favourite on a `share` of the visits, and logs no chances."""
    rng = np.random.default_rng(seed)
    log = pd.DataFrame({"timestamp": START + 10 * np.arange(events), "age": rng.normal(size=events).round(3)})
    log["segment"] = rng.choice([f"s{number}" for number in range(items)], events)
    log["user_id"] = np.char.add("u", rng.integers(events // 10, size=events).astype(str))
    keys = {"hour": log["timestamp"] // 3_600, "age": log["age"] > 0.5, "nothing": 0 * log["timestamp"]}.get(
        by, log.get(by)
    )
    favourite = pd.factorize(keys)[0] % items
    item = np.where(rng.random(events) < share, favourite, rng.integers(items, size=events))
    chance = 0.05 + 0.15 * (item == favourite) * (item == 0) + 0.08 * (item == 1)
    names = np.array(list("abcdefghij"))
    return log.assign(
        item_id=names[item],
        reward=1 * (rng.random(events) < chance),
        chance=share * (item == favourite) + (1 - share) / items,
        always_a="a",
        always_b="b",
    )
