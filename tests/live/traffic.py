"""Seeded live traffic for tests."""

import json
import os

import numpy as np

import banditlib

START = 1_700_000_000


def impression(event_id, seconds, user="u", item="a", **more):
    message = {"event_id": event_id, "timestamp": START + seconds, "user_id": user, "item_id": item}
    return message | {"candidates": ["a", "b"], "propensity": 0.5} | more


def reward(event_id, seconds, value=1):
    return {"event_id": event_id, "timestamp": START + seconds, "reward": value}


def visits(count, seed=0, first=0, users=30, items=12):
    """One impression a second, each with its reward."""
    rng = np.random.default_rng([seed, first])
    for number in range(first, first + count):
        pool = [f"item-{item}" for item in rng.permutation(items)[:5]]
        clicked = int(rng.random() < (1 + int(pool[0][5:]) % 4) / 8)
        user = f"user-{rng.integers(users)}"
        yield impression(f"e{number}", number, user, pool[0], candidates=pool, propensity=0.2, reward=clicked)


def split_rewards(events):
    """The impressions without rewards, and a message for each click two seconds later."""
    events = list(events)
    clicks = [reward(event["event_id"], event["timestamp"] - START + 2) for event in events if event["reward"]]
    return [event | {"reward": 0} for event in events], clicks


def part(messages, number):
    """The messages of one stretch of 50 seconds."""
    return [message for message in messages if (message["timestamp"] - START) // 50 == number]


def drop_file(folder, name, messages):
    """A whole file, newer than those before it."""
    folder.mkdir(exist_ok=True)
    lines = [message if isinstance(message, str) else json.dumps(message) for message in messages]
    unfinished, moment = folder / f".{name}", START + len(list(folder.iterdir()))
    unfinished.write_text("\n".join(lines))
    os.utime(unfinished, (moment, moment))
    unfinished.replace(folder / name)


def learn(root, engine=None, **live):
    return banditlib.learn({"policies": {"ucb1": {}}, "live": live}, root / "run", drain=True, engine=engine)


def as_sent(events):
    return [(event["timestamp"], event["user_id"], event["item_id"], event["reward"]) for event in events]


def as_learnt(run):
    """In the order in which they were learnt."""
    events = run.events
    assert run.user_state["updates"].sum() == len(events)
    seconds = [time.timestamp() for time in events["timestamp"]]
    return list(zip(seconds, events["user_id"], events["item_id"], events["reward"], strict=True))
