"""The keys of a report, in order. `make docs` copies their meanings into the reference."""

from collections.abc import Mapping
from typing import Any

REPORT = {
    "answer": "The sentences that the report opens with",
    "events": "Lines of the input that were accepted",
    "rejected": "Lines that were not",
    "evaluated": "Events after `pretrain_days`",
    "first_time": "The earliest event's time, in ISO 8601. Null if the log has no times",
    "last_time": "The latest",
    "logged_ctr": "The mean reward of the evaluated events",
    "synthetic": "Whether any events came from `banditlib generate`",
    "rewards": '`"clicks"` if all are 0 or 1, else `"numbers"`',
    "minimise": "Whether the reward is a cost",
    "live": "For a run of `learn`, what [its own traffic](live.md#the-report) earned. Otherwise null",
    "propensities": 'Their `source`, which is `"known"`, `"assumed"` or `"estimated"`; how many events were `checked`;'
    " and whether they `are_wrong`",
    "verdict": "`supported` and `winner`, as [above](#the-verdict)",
    "best": "The best policy, or null if the verdict is not supported. Without a winner, the mean over seeds decides"
    " which that is. It has the `name`, the label `policy` of one of its seeds, and the six figures. `held_out` is true"
    " if they come from the part of the log on which a sweep was not chosen. `runner_up` is its lead over the next"
    " policy, as in `differences`. `slices_checked` counts the slices that were large enough to check."
    " `changed_outcomes` names the outcomes that clearly differ from the log's. `decisive_user`"
    " is null, or has the `user` who causes most of the doubt about the lead,"
    " their `events`, and the `ctr_difference` without them",
    "single_item": "The [best single item](#the-best-single-item): the `item` that it chose most, that item's own"
    " `item_ctr`, the `events` that it was judged on, the six figures, and by label each policy's `leads` over it",
    "without_wild": "Null, or the result with the [wild](rewards.md#wild-rewards) `rewards` taken as 0: `logged_ctr`,"
    " the six figures of the `policies`, the `leader`, and its lead over the `runner_up`",
    "importance": "By label, a list of the [features](#what-a-policy-has-learnt) with their `side`, `feature`, `effect`"
    " and `share`",
    "policies": "By label, the keys of the next table",
    "differences": "A list of `policy`, `other`, `ctr_difference`, `low` and `high`, with the better policy first. With"
    " up to 20 policies it has every pair. With more, it has the best against each other one",
    "seeds": "For each setting with several seeds: their number `seeds`, the mean `ctr`, the geometric mean"
    " `ctr_ratio`, `low` and `high`",
    "sweep": "`early_events` and `rest_events` count the two parts of the log. `groups` has, by policy name, the"
    " `points` (combinations of settings) and the `chosen` one, which is null if the verdict is not supported. A point"
    " has its `settings`, and results as in `seeds` for `early` and `rest`",
    "slices": "[Each slice](slices.md), by column and value",
    "losses": "The [slices in which the best policy loses](slices.md#where-the-winner-loses)",
    "positions": "How much [each position](carousels.md#how-much-each-position-is-seen) is seen",
    "outcomes": "By name, each [further outcome](rewards.md#further-outcomes)",
    "training": "The `policy` to train, and the `options` of `banditlib replay` that train it. The options are null if"
    " it has already learnt from every event",
    "users": "By user: `events`, `logged_ctr`, and under `policies` each one's `matched`, `clicks` and `ctr`",
    "ab_tests": "A list with the result of each [A/B test](ab-tests.md) in the log",
    "warnings": "The messages of the findings",
    "findings": "The [findings](#findings), each with its `code`, `severity` and `message`",
}

POLICY = {
    "matched": "The number of matches",
    "clicks": "Their total reward",
    "ctr": "The replay estimate",
    "ctr_low": "The lower end of its interval",
    "ctr_high": "The upper end",
    "ctr_ratio": "`ctr / logged_ctr`",
    "low": "The lower end of its interval",
    "high": "The upper end",
    "kept": "Matches that rejection sampling kept",
    "estimates": "The same six figures for `ips`, `snips`, `rejection` and, if computed, `dr`",
    "weights": "For the weights w: the `mean`, its standard error `mean_error`, the `max` and the"
    " `effective_sample_size`",
    "buckets": "With `learning_share` below 1: `events`, `matched`, `clicks` and the six figures, for each of"
    " `learning` and `deployment`",
    "choices": "For a fixed policy, the shares of its choices that"
    " [could not be judged](fixed-policies.md#what-the-log-cannot-judge)",
}

LIVE = {
    "decisions": "The decisions that were learnt",
    "ctr": "Their mean reward",
    "lift": "Over the `decisions` that were evaluated: the `uniform_ctr`, the `ratio` of the service's to it, and that"
    " ratio's interval from `low` to `high`. Null while the traffic cannot show it",
    "lift_without_wild": "The same without the [wild rewards](rewards.md#wild-rewards), if there are any",
    "by_date": "The `decisions` and `ctr` of each day, in UTC",
    "by_hour": "The same for the last 48 hours that had traffic",
    "by_item": "The same for the 100 most shown items, among the 10,000 that were shown last",
    "delay": "With two streams: the counts of all `rewards` and of the `late`, `lost` and `unmatched` ones. Of about"
    " the last thousand, half came within `median_seconds` and 95% within `most_seconds`",
    "intake": "The number of `batches`, the `rejects` by reason, and the last `committed_at` and `lag_seconds`",
}

LOSS = {
    "column": "The column of the slice",
    "value": "Its value",
    "policy": "The best policy",
    "other": "The one that it loses to; null for the logging policy",
    "ctr": "The best policy's estimate in the slice",
    "other_ctr": "The other's",
    "low": "The lower end of the widened interval of `ctr` − `other_ctr`",
    "high": "The upper end",
}

AB_TEST = {
    "name": "The test's name",
    "control": "Its first arm",
    "split_p": "The p-value of the split",
    "split_is_off": "Whether that is under 0.001",
    "loss_is_uneven": "Whether the arms' `lost_share` differ by over 5 points",
    "arms": "By name, each with the keys of the next table",
    "without_wild": "Null, or the sizes of the [wild](rewards.md#wild-rewards) `rewards`, and the `arms` without them",
    "undone": "How many decisions are left out because of a rollback",
}

ARM = {
    "share": "The planned share of users",
    "users": "The number of users",
    "decisions": "The number of decisions that are compared",
    "waiting": "The number of others, whose rewards [have not had time to come](ab-tests.md#slow-rewards)",
    "late_share": "The share of its rewards that came after the wait, and counted. Null with one stream",
    "lost_share": "The share that came too late to count",
    "ctr": "The mean reward of a decision",
    "difference": "`ctr` less the first arm's",
    "difference_low": "The lower end of its interval",
    "difference_high": "The upper end",
    "lift": "The difference as a share of the first arm's `ctr`",
    "lift_low": "The lower end of its interval. It has one only if that `ctr` is clearly above 0",
    "lift_high": "The upper end",
    "claim": '`"better"`, `"worse"` or null. Where rewards are [costs](rewards.md), lower is better',
    "offline": "`ctr`, `ctr_low` and `ctr_high` as this run's replay estimates them, or null",
    "offline_before": "The same from the run in `start_from`",
}


def _in_order(keys: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
    """It fails on a key that is not described here, so that a report has none."""
    return {key: values[key] for key in sorted(values, key=list(keys).index)}


def arranged(report: Mapping[str, Any]) -> dict[str, Any]:
    policies = {label: _in_order(POLICY, own) for label, own in report["policies"].items()}
    losses = [_in_order(LOSS, loss) for loss in report["losses"]]
    tests = [
        _in_order(AB_TEST, test) | {"arms": {name: _in_order(ARM, arm) for name, arm in test["arms"].items()}}
        for test in report["ab_tests"]
    ]
    return _in_order(REPORT, report) | {
        "policies": policies,
        "losses": losses,
        "ab_tests": tests,
        "live": report["live"] and _in_order(LIVE, report["live"]),
    }
