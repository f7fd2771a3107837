"""A/B tests in a report's sentences and tables."""

from collections.abc import Iterator

from banditlib.reporting import cells
from banditlib.reporting.cells import Section, Summary, reward_name
from banditlib.reporting.yardsticks import named_rewards

_OFFLINE = {"offline": "this log", "offline_before": "start_from"}


def ab_answer(summary: Summary) -> str:
    """On the test with the latest decisions."""
    test = summary["ab_tests"][-1]
    opening = f"A/B test {test['name']}:"
    if test["split_is_off"]:
        return f"{opening} its users are not split as planned, so it shows nothing."
    if test["loss_is_uneven"]:
        return f"{opening} one arm has lost more of its rewards than another, so it shows nothing."
    standings = _standings(summary, test["arms"], test["control"])
    if tame := test["without_wild"]:
        standings += f". Without {named_rewards(tame['rewards'])}, {_standings(summary, tame['arms'], test['control'])}"
    undone = f" This leaves out {test['undone']:,} decisions that a rollback undid." if test["undone"] else ""
    waiting = sum(arm["waiting"] for arm in test["arms"].values())
    too_new = (
        f" The newest decisions ({waiting:,}) are left out, since their rewards may still come." if waiting else ""
    )
    return f"{opening} {standings}.{too_new}{undone}"


def ab_sections(summary: Summary) -> Iterator[Section]:
    quantity = reward_name(summary)
    for test in reversed(summary["ab_tests"]):
        rows = [[name, *_online(arm)] for name, arm in test["arms"].items()]
        header = ["arm", "share", "users", "decisions", quantity, "lift", "95% interval, at any look"]
        yield Section(f"A/B test {test['name']}, against {test['control']}", header, rows)
        if tame := test["without_wild"]:
            rows = [[name, *_online(arm)] for name, arm in tame["arms"].items()]
            yield Section(f"A/B test {test['name']}, without {named_rewards(tame['rewards'])}", header, rows)

        rows = [
            [name, source, cells.number(arm["ctr"]), *_estimate(arm[key])]
            for name, arm in test["arms"].items()
            for key, source in _OFFLINE.items()
            if arm[key]
        ]
        header = ["arm", "estimated on", f"online {quantity}", f"offline {quantity}", "95% interval"]
        yield Section(f"A/B test {test['name']}, beside the offline estimates", header, rows, names=2)


def _standings(summary: Summary, arms: Summary, control: str) -> str:
    return "; ".join(_standing(summary, name, arm, control) for name, arm in arms.items() if name != control)


def _standing(summary: Summary, name: str, arm: Summary, control: str) -> str:
    if arm["difference_low"] is None:
        return f"{name} and {control} have too few users or rewards to compare yet"
    change, interval = _change(arm)
    verb = {"better": "beats", "worse": "loses to", None: "cannot be told yet from"}[arm["claim"]]
    return f"{name} {verb} {control}, with {change} in {reward_name(summary)} (95% interval {interval})"


def _online(arm: Summary) -> list[str]:
    counts = map(cells.count, (arm["users"], arm["decisions"]))
    return [f"{100 * arm['share']:.3g}%", *counts, cells.number(arm["ctr"]), *_change(arm)]


def _change(arm: Summary) -> tuple[str, str]:
    """As a share of the control's mean, unless that is too near 0."""
    is_relative = arm["lift"] is not None and (arm["lift_low"] is not None or arm["difference_low"] is None)
    key, style = ("lift", ".1%") if is_relative else ("difference", cells.format_for(arm["difference"] or 0))
    value, low, high = (cells.signed(arm[name], style) for name in (key, f"{key}_low", f"{key}_high"))
    return value, cells.interval(low, high)


def _estimate(estimate: Summary) -> list[str]:
    value, low, high = (cells.number(estimate[key]) for key in ("ctr", "ctr_low", "ctr_high"))
    return [value, cells.interval(low, high)]
