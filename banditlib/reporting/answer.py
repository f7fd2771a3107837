"""The sentences that a report opens and ends with."""

from collections.abc import Mapping
from typing import Any

from banditlib.core.notices import Code
from banditlib.core.training import model_folder, training_command
from banditlib.evaluation import findings
from banditlib.evaluation.findings import listing
from banditlib.reporting.ab_sections import ab_answer
from banditlib.reporting.cells import Summary, a_mean, format_for, number
from banditlib.reporting.live_sections import live_answer
from banditlib.reporting.yardsticks import named_rewards

_OBSTACLES = {
    findings.NOTHING_EVALUATED.code: "no event has been evaluated yet",
    findings.NO_PROPENSITIES.code: "it has no propensities",
    Code.WRONG_PROPENSITIES: "its propensities are wrong",
    Code.ESTIMATED_PROPENSITIES: "its propensities are only estimated",
    findings.NO_EXPLORATION.code: "it has no exploration",
    findings.BIASED_WEIGHTS.code: "a policy's importance weights do not average 1",
    findings.LITTLE_EXPLORATION.code: "it has too little exploration",
    findings.FEW_CLICKS.code: "it has too few matched rewards",
}
_LOSSES_NAMED = 3
_SHARE_WORTH_SAYING = 0.001


def answer(summary: Summary) -> str:
    """What was measured online comes before what is estimated."""
    if not summary["live"]:
        return _offline_answer(summary)
    sentences = [live_answer(summary), ab_answer(summary) if summary["ab_tests"] else ""]
    if summary["best"] and summary["best"]["runner_up"]:  # Alone, a policy would be compared with its own traffic.
        sentences.append(f"Offline: {_offline_answer(summary)}")
    return " ".join(filter(None, sentences))


def _offline_answer(summary: Summary) -> str:
    """Which policy, by how much, how sure, and where it loses."""
    codes = [finding["code"] for finding in summary["findings"]]
    best = summary["best"]
    if best is None:
        causes = [cause for code, cause in _OBSTACLES.items() if code in codes]
        if summary["propensities"]["source"] == "estimated" and causes[1:]:
            causes = causes[1:]  # Trusting them would not help.
        return f"This log cannot say which policy is best, because {listing(causes)}.{_without_wild(summary)}"

    standing = _against_the_log(summary, best)
    if summary["verdict"]["winner"]:
        opening = f"Winner: {best['name']}, with {standing}{_lead(summary, best)}."
    elif best["runner_up"] is None:
        opening = f"{best['name']} has {standing}."
    else:
        opening = (
            f"No policy clearly beats all others, but {best['name']} is ahead, with {standing}{_lead(summary, best)}."
        )
    sentences = [opening, _single_item(summary, best), _drawbacks(summary, best), _without_wild(summary).strip()]
    sentences += [one["message"] for one in summary["findings"] if one["code"] == findings.ONE_DECISIVE_USER.code]
    if summary["propensities"]["source"] == "estimated":
        sentences.append("This rests on estimated propensities.")
    if any(finding["severity"] == "severe" for finding in summary["findings"]):
        sentences.append("Severe findings put this in doubt.")
    return " ".join(filter(None, sentences))


def next_step(summary: Summary, log: str, run: str) -> list[str]:
    """A sentence, and then any command."""
    training = summary["training"]
    if training is None or (summary["live"] and training["options"] is None):
        return []
    label = training["policy"]
    if training["options"] is None:
        return [f"{label} has learnt from every event. To serve it:", f"banditlib.load_model({run!r}, {label!r})"]
    return [
        f"This replay taught {label} only some of the events. To train it on all, and then serve {model_folder(run)}:",
        training_command(training["options"], log, run),
    ]


def loss_place(loss: Mapping[str, Any]) -> str:
    return f"{loss['column']} is {loss['value']}"


def _against_the_log(summary: Summary, best: Mapping[str, Any]) -> str:
    figure = f"{a_mean(summary)} of {number(best['ctr'])}"
    if best["held_out"]:
        figure += " on the events that did not choose its settings"
    if best["low"] is None:
        interval = f"{number(best['ctr_low'])} to {number(best['ctr_high'])}"
        spread = "" if best["ctr_low"] is None else f" (95% interval {interval})"
        return f"{figure}{spread}, where the log has {number(summary['logged_ctr'])}"
    if best["low"] <= 1 <= best["high"]:
        return f"{figure}, which cannot be told from the log's ({_change(best['ctr_ratio'])}, {_range(best)})"
    is_worse = (best["ctr_ratio"] > 1) == summary["minimise"]
    return f"{figure}, {'but that is' if is_worse else 'which is'} {_size(best)} the log's ({_range(best)})"


def _lead(summary: Summary, best: Mapping[str, Any]) -> str:
    lead = best["runner_up"]
    if lead is None or lead["low"] is None or best["held_out"]:
        return ""
    sign = -1 if summary["minimise"] else 1
    if sign * lead["ctr_difference"] < 0:  # It is ahead over all seeds, and the rival had one lucky seed.
        return ""
    low, high = sorted((sign * lead["low"], sign * lead["high"]))
    style = format_for(best["ctr"])
    return f"; it leads {lead['other']} by {sign * lead['ctr_difference']:{style}} ({low:{style}} to {high:{style}})"


def _without_wild(summary: Summary) -> str:
    tame = summary["without_wild"]
    other_faults = {finding["code"] for finding in summary["findings"]} & _OBSTACLES.keys() - {findings.FEW_CLICKS.code}
    if not tame or not tame["leader"] or other_faults:
        return ""
    leader = tame["policies"][tame["leader"]] | {"held_out": False, "runner_up": tame["runner_up"]}
    standing = _against_the_log({**summary, "logged_ctr": tame["logged_ctr"]}, leader)
    return f" Without {named_rewards(tame['rewards'])}, {tame['leader']} has {standing}{_lead(summary, leader)}."


def _single_item(summary: Summary, best: Mapping[str, Any]) -> str:
    """Whether personalising pays. A bot or a wild reward would decide that too."""
    single = summary["single_item"]
    lead = single and single["leads"][best["policy"]]
    if not lead or lead["low"] is None or summary["without_wild"] or best["decisive_user"]:
        return ""
    sign = -1 if summary["minimise"] else 1
    low, high = sorted((sign * lead["low"], sign * lead["high"]))
    rival = f"learning one best item for everyone, which earns {number(single['ctr'])} (mostly with {single['item']})"
    if low <= 0:
        return f"It loses to {rival}." if high < 0 else f"It cannot be told from {rival}."
    # The lead may be no more than what it costs to find that item.
    if single["item_ctr"] is not None and low <= sign * (single["item_ctr"] - single["ctr"]):
        return f"It beats {rival}, but not clearly that item's own {number(single['item_ctr'])}."
    return f"It clearly beats {rival}."


def _drawbacks(summary: Summary, best: Mapping[str, Any]) -> str:
    clauses = []
    surest = {loss_place(loss): loss for loss in reversed(summary["losses"])}
    places = list(dict.fromkeys(map(loss_place, summary["losses"])))
    if places:
        named = [f"to {surest[place]['other'] or 'the log'} where {place}" for place in places]
        clauses.append(f"it loses {listing(named, _LOSSES_NAMED)}")
    elif summary["slices"]:
        count = best["slices_checked"]
        clauses.append(
            f"it clearly loses in no slice, of {count:,} checked" if count else "no slice is large enough to check"
        )
    for name in best["changed_outcomes"]:
        outcome = summary["outcomes"][name]
        result = outcome["policies"][best["policy"]]
        if result["low"] is None:
            clauses.append(f"its {name} is {number(result['ctr'])}, where the log has {number(outcome['logged_ctr'])}")
        else:
            clauses.append(f"its {name} is {_size(result)} the log's")
    choices = summary["policies"][best["policy"]].get("choices")
    if choices and (left_out := choices["faulty"] + choices["outside_pool"]) >= _SHARE_WORTH_SAYING:
        clauses.append(f"its figures leave out the {left_out:.1%} of the events on which its choice cannot be judged")
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}." if sentence else ""


def _size(result: Mapping[str, Any]) -> str:
    return f"{_change(result['ctr_ratio'])[1:]} {'above' if result['ctr_ratio'] > 1 else 'below'}"


def _range(result: Mapping[str, Any]) -> str:
    return f"95% interval {_change(result['low'])} to {_change(result['high'])}"


def _change(ratio: float) -> str:
    return f"{ratio - 1:+,.0%}" if abs(ratio - 1) >= 0.1 else f"{ratio - 1:+.1%}"
