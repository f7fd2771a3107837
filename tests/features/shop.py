"""A shop whose visitors buy what suits their plan and their region, if it is cheap.

All of its runs of the default policy have one compiled shape: 16 places of context, and 4 for a candidate.
"""

import numpy as np

import banditlib
from tests.live.traffic import START, drop_file

PLANS, REGIONS = ["free", "plus", "pro"], ["north", "south"]
ITEMS = [f"{plan} {region}" for plan in PLANS for region in REGIONS]


def visits(count, first=0, plans=PLANS):
    """Each shows a random item."""
    rng = np.random.default_rng(first)
    for number in range(first, first + count):
        visitor = {"plan": str(rng.choice(plans)), "region": str(rng.choice(REGIONS)), "age": rng.normal(40, 10)}
        pool, prices = rng.permutation(ITEMS).tolist(), rng.uniform(10, 30, len(ITEMS)).round(2).tolist()
        plan, region = pool[0].split()
        chance = 0.35 * (plan == visitor["plan"]) + 0.35 * (region == visitor["region"]) + (30 - prices[0]) / 70
        event = {"event_id": f"e{number}", "timestamp": START + number, "user_id": f"u{rng.integers(500)}"}
        event |= {"item_id": pool[0], "candidates": pool, "price": prices, "propensity": 1 / len(ITEMS)}
        yield event | visitor | {"model_version": 0, "reward": int(rng.random() < chance)}


def settings(root, user_features, **more):
    table = {"user_features": user_features, "candidate_features": ["price"]}
    return {"table": table, "live": {"impressions": {"folder": str(root / "in")}}} | more


def learn(root, events, user_features, engine=None, **more):
    events = list(events)
    drop_file(root / "in", f"{events[0]['timestamp']}.jsonl", events)
    return banditlib.learn(settings(root, user_features, **more), root / "run", drain=True, engine=engine)


def scores(model, user=None, price=20, **features):
    """In the order of ITEMS."""
    offered = [{"id": item, "price": price} for item in ITEMS]
    decision = model.rank(user, offered, len(ITEMS), features={"age": 40} | features)
    return np.array([decision.scores[decision.items.index(item)] for item in ITEMS])


def means(model, user, candidates, **features):
    """The scores without the bonus for exploring, by item."""
    decision = model.rank(user, candidates, len(candidates), features=features, explain=True)
    return {item: sum(own.values()) - own["bonus"] for item, own in zip(decision.items, decision.parts, strict=True)}


def favourite(model, **features):
    return ITEMS[scores(model, **features).argmax()]
