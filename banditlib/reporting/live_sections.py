"""A live run's own traffic in a report's sentences and tables."""

from collections.abc import Iterator

from banditlib.reporting import cells
from banditlib.reporting.cells import Section, Summary, reward_name
from banditlib.reporting.yardsticks import named_rewards

_IN_THE_TERMINAL, _ON_A_PAGE = 10, 60  # Rows.
_UNITS = ((86_400, "days"), (3_600, "h"), (60, "min"))


def live_answer(summary: Summary) -> str:
    live = summary["live"]
    if not live["decisions"]:
        return "The run has learnt from no decision yet."
    earned = (
        f"The service has {cells.a_mean(summary)} of {cells.number(live['ctr'])} over {live['decisions']:,} decisions"
    )
    if live["lift"] is None:
        needs_more = cells.has_lifts(summary) and live["ctr"] >= 0
        return (
            f"{earned}. It has not explored enough to show what uniform choice would earn."
            if needs_more
            else f"{earned}."
        )
    compared = live["lift"]["decisions"]
    link = ", which is" if compared == live["decisions"] else f". On the last {compared:,} it is"
    sentence = f"{earned}{link} {_lift(live['lift'])}."
    if live["lift_without_wild"]:
        sentence += (
            f" Without {named_rewards(summary['without_wild']['rewards'])} it is {_lift(live['lift_without_wild'])}."
        )
    return sentence


def _lift(lift: Summary) -> str:
    ends = cells.interval(cells.ratio(lift["low"]), cells.ratio(lift["high"]))
    return f"{cells.ratio(lift['ratio'])} times that of uniform choice (95% interval {ends})"


def live_sections(summary: Summary, everything: bool) -> Iterator[Section]:
    live, count = summary["live"], _ON_A_PAGE if everything else _IN_THE_TERMINAL
    step = "date" if len(live["by_date"]) > 2 else "hour"
    times, items = list(live[f"by_{step}"].items()), list(live["by_item"].items())
    yield _traffic(summary, f"By {step} (UTC){', the latest' * (len(times) > count)}", step, times[-count:])
    yield _traffic(summary, f"By item{', the most shown' * (len(items) > count)}", "item", items[:count])
    if delay := live["delay"]:
        rows = [["half within", _duration(delay["median_seconds"])], ["95% within", _duration(delay["most_seconds"])]]
        fates = {
            "late": "after the wait, and counted",
            "lost": "too late to count",
            "unmatched": "without an impression",
        }
        rows += [[fate, f"{delay[key] / delay['rewards']:.1%}"] for key, fate in fates.items()]
        yield Section("Delay of rewards", ["rewards", cells.count(delay["rewards"])], rows)

    intake = live["intake"]
    rows = [
        ["micro-batches", cells.count(intake["batches"])],
        ["last commit (UTC)", cells.moment(intake["committed_at"])],
    ]
    if intake["lag_seconds"] is not None:
        rows.append(["newest decision's age when learnt", _duration(intake["lag_seconds"])])
    rows.append(["rejected", cells.count(summary["rejected"])])
    rows += [[f"of which: {reason}", cells.count(lines)] for reason, lines in list(intake["rejects"].items())[:count]]
    yield Section("Intake", ["decisions", cells.count(live["decisions"])], rows)


def _traffic(summary: Summary, title: str, name: str, parts: list[tuple[str, Summary]]) -> Section:
    total = summary["live"]["decisions"]
    rows = [
        [key, cells.count(own["decisions"]), f"{own['decisions'] / total:.1%}", cells.number(own["ctr"])]
        for key, own in parts
    ]
    return Section(title, [name, "decisions", "share", reward_name(summary)], rows)


def _duration(seconds: float) -> str:
    size, unit = next((step for step in _UNITS if abs(seconds) >= 2 * step[0]), (1, "s"))
    return f"{seconds / size:,.1f} {unit}"
