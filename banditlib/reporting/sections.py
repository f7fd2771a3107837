"""A report's figures as titled tables of text, which the terminal and the HTML page both show."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from banditlib.evaluation.findings import TOO_CLOSE
from banditlib.reporting import cells
from banditlib.reporting.ab_sections import ab_sections
from banditlib.reporting.cells import Section, Summary, reward_name
from banditlib.reporting.live_sections import live_sections
from banditlib.reporting.part_sections import part_sections

_ESTIMATORS = {"ips": "IPS", "snips": "SNIPS", "dr": "DR", "rejection": "rejection"}
SINGLE_ITEM_NAME = "(best single item)"
_FEATURES_IN_THE_TERMINAL = 8
_POLICIES_IN_PARTS = 4  # Of the terminal's tables of slices and outcomes.


def ranked(summary: Summary) -> list[str]:
    """Best first. If the log cannot judge the policies, they keep the order of the configuration."""
    if not summary["verdict"]["supported"]:
        return list(summary["policies"])
    values = {label: result["ctr"] for label, result in summary["policies"].items()}
    sign = 1 if summary["minimise"] else -1
    return sorted(values, key=lambda label: (math.inf if values[label] is None else sign * values[label], label))


def shortlist(labels: Sequence[str], count: int = 8, each: int = 3) -> list[str]:
    """The ranked labels to show in detail, in order: `count` in all, and `each` of a sweep, whose best goes first."""
    seen: Counter[str] = Counter()
    turn = {}  # 1 for the best of its sweep, 2 for the next, and so on.
    for label in labels:
        group = label.partition("[")[0]
        seen[group] += 1
        turn[label] = seen[group]
    shown = set(sorted(labels, key=turn.__getitem__)[:count])
    return [label for label in labels if label in shown and turn[label] <= each]


def printable(text: str) -> str:
    """Ids come from the log, and a control character in one must reach neither a terminal nor a page."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def headline(summary: Summary) -> str:
    kind = "synthetic events" if summary["synthetic"] else "events"
    events = f"{summary['events']:,} {kind}"
    if summary["evaluated"] != summary["events"]:
        events += f" ({summary['evaluated']:,} evaluated)"
    logged = "CTR" if reward_name(summary) == "CTR" else f"mean {reward_name(summary)}"
    counts = f"{events}, {summary['rejected']:,} rejected, logged {logged} {cells.number(summary['logged_ctr'])}"
    if summary["first_time"] is None:
        return counts
    return f"{counts}, from {cells.moment(summary['first_time'])} to {cells.moment(summary['last_time'])} UTC"


def messages(summary: Summary, *severities: str) -> list[str]:
    return [finding["message"] for finding in summary["findings"] if finding["severity"] in severities]


def sections(summary: Summary, everything: bool) -> list[Section]:
    """Without `everything`, what adds nothing on a uniformly logged file is left out, and so are the users."""
    found = [*ab_sections(summary), *(live_sections(summary, everything) if summary["live"] else ())]
    if shows_replay(summary):
        found += _replay_sections(summary, everything)
    found.append(_importance(summary, everything))
    return [section for section in found if section.rows]


def shows_replay(summary: Summary) -> bool:
    return not summary["live"] or bool(summary["verdict"]["supported"])


def _replay_sections(summary: Summary, everything: bool) -> list[Section]:
    found = [_policies(summary), *_sweep(summary), _seeds(summary), *_differences(summary)]
    found.append(_buckets(summary))
    found += part_sections(summary, _labels_in_parts(summary, everything))
    if summary["evaluated"] and (everything or _is_skewed(summary)):
        found += [_estimates(summary), _weights(summary)]
    if everything:
        found.append(_users(summary))
    return found


def _importance(summary: Summary, everything: bool) -> Section:
    """Of the best policy whose scores features move."""
    label = next((label for label in ranked(summary) if label in summary["importance"]), None)
    features = summary["importance"].get(label, [])[: None if everything else _FEATURES_IN_THE_TERMINAL]
    rows = [[one["feature"], one["side"], cells.number(one["effect"]), f"{one['share']:.0%}"] for one in features]
    return Section(f"What matters to {label}", ["feature", "of the", "moves scores by", "share"], rows, names=2)


def _labels_in_parts(summary: Summary, everything: bool) -> list[str]:
    """With the one that the answer is about, which in a sweep need not be among the first."""
    labels = shortlist(ranked(summary)) if everything else shortlist(ranked(summary), _POLICIES_IN_PARTS)
    best = summary["best"]
    return [best["policy"], *labels[:-1]] if best and best["policy"] not in labels else labels


def _is_skewed(summary: Summary) -> bool:
    """Rejection sampling keeps at least half of the matches of a nearly uniform log."""
    results = summary["policies"].values()
    has_robust_estimates = any("dr" in result["estimates"] for result in results)
    keeps_few = any(2 * result["kept"] < result["matched"] for result in results)
    return has_robust_estimates or keeps_few


def _replay_header(summary: Summary) -> list[str]:
    return ["matched", "clicks" if reward_name(summary) == "CTR" else "total", *cells.result_header(summary)]


def _replay(result: Summary) -> list[str]:
    return [cells.count(result["matched"]), cells.count(result["clicks"]), *cells.result(result)]


def _policies(summary: Summary) -> Section:
    rows = [[label, *_replay(summary["policies"][label])] for label in ranked(summary)]
    if single := summary["single_item"]:
        rows.append([SINGLE_ITEM_NAME, cells.MISSING, cells.MISSING, *cells.result(single)])
    title = "Replay on estimated propensities" if summary["propensities"]["source"] == "estimated" else "Replay"
    title += "" if summary["verdict"]["supported"] else ", not ranked"
    return Section(title, ["policy", *_replay_header(summary)], rows)


def _differences(summary: Summary) -> Iterator[Section]:
    if not summary["verdict"]["supported"]:
        return
    best, *others = shortlist(ranked(summary))
    style = cells.format_for(summary["policies"][best]["ctr"] or 0)
    minimise = summary["minimise"]
    rows = []
    for pair in summary["differences"]:
        if pair["policy"] == best and pair["other"] in others:
            gap = cells.signed(pair["ctr_difference"], style)
            interval = cells.interval(cells.signed(pair["low"], style), cells.signed(pair["high"], style))
            rows.append([pair["other"], gap, interval, _is_clear(pair, minimise)])
    if summary["single_item"]:
        pair = summary["single_item"]["leads"][best]
        interval = cells.interval(cells.signed(pair["low"], style), cells.signed(pair["high"], style))
        rows.append(
            [SINGLE_ITEM_NAME, cells.signed(pair["ctr_difference"], style), interval, _is_clear(pair, minimise)]
        )
    too_close = any(finding["code"] == TOO_CLOSE.code for finding in summary["findings"])
    title = f"No winner: {best} against the others" if too_close else f"Lead of {best}"
    yield Section(
        title, ["over", f"in {reward_name(summary)}", "95% interval", "below zero" if minimise else "above zero"], rows
    )


def _is_clear(pair: Summary, minimise: bool) -> str:
    if pair["low"] is None:
        return cells.MISSING
    return "yes" if (pair["high"] < 0 if minimise else pair["low"] > 0) else "no"


def _seeds(summary: Summary) -> Section:
    rows = [[name, str(result["seeds"]), *cells.result(result)] for name, result in summary["seeds"].items()]
    return Section("Mean over seeds", ["policy", "seeds", *cells.result_header(summary)], rows)


def _sweep(summary: Summary) -> Iterator[Section]:
    sweep = summary["sweep"]
    if not sweep or not summary["verdict"]["supported"]:
        return
    rows = []
    for group in sweep["groups"].values():
        judged = group["points"][group["chosen"]]["rest"]
        rows.append([group["chosen"], str(len(group["points"])), *cells.result(judged)])
    title = f"Chosen on the first {sweep['early_events']:,} events, judged on the other {sweep['rest_events']:,}"
    yield Section(title, ["policy", "tried", *cells.result_header(summary)], rows)


def _buckets(summary: Summary) -> Section:
    rows = [
        [label, traffic, *_replay(result)]
        for label in shortlist(ranked(summary))
        for traffic, result in summary["policies"][label].get("buckets", {}).items()
    ]
    return Section("Learning and deployment buckets", ["policy", "bucket", *_replay_header(summary)], rows, names=2)


def _estimates(summary: Summary) -> Section:
    rows = [
        [label, _ESTIMATORS[name], *cells.result(result)]
        for label in shortlist(ranked(summary))
        for name, result in summary["policies"][label]["estimates"].items()
    ]
    return Section("Other estimators", ["policy", "estimator", *cells.result_header(summary)], rows, names=2)


def _weights(summary: Summary) -> Section:
    rows = []
    for label in shortlist(ranked(summary)):
        result = summary["policies"][label]
        found = result["weights"]
        size = cells.count(round(found["effective_sample_size"] or 0))
        rows.append([label, cells.ratio(found["mean"]), cells.ratio(found["max"]), size, cells.count(result["kept"])])
    return Section("Importance weights", ["policy", "mean", "largest", "effective sample", "kept by rejection"], rows)


def _users(summary: Summary) -> Section:
    labels = shortlist(ranked(summary), 4)
    rows = []
    for user_id, user in summary["users"].items():
        by_policy = [cells.number(user["policies"][label]["ctr"]) for label in labels]
        rows.append([user_id, cells.count(user["events"]), cells.number(user["logged_ctr"]), *by_policy])
    quantity = reward_name(summary)
    title = f"{quantity[0].upper()}{quantity[1:]} of the busiest users or user clusters"
    return Section(title, ["user", "events", "logged", *labels], rows)
