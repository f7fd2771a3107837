"""Opening a release's archive, and comparing with what it holds.

The fixtures may come from another kind of CPU, so floats may differ in their last digits. All else must be equal.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import banditlib
from banditlib.reporting.trust import without_lifts
from banditlib.store.event_rows import EVENT_ROWS, STORED_ROWS, event_batches
from banditlib.store.local import LocalTables
from banditlib.store.schemas import EVENTS, PROGRESS, SEGMENTS
from tests.logs import LOG_ORDER, ORDER, TIMINGS, stored

_NEW_COLUMNS = ("min_reward", "checked", "tally", "total", "erased", "erasures", "erased_keys")


def unpacked(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def recorded(release, case):
    return json.loads((release / case.name / "answers.json").read_text())


def assert_holds(found, expected, place=""):
    """`found` has all that is `expected`. Its dictionaries may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key in ("warnings", "notices"):  # A later release may have more to say of the same run.
                assert all(remark in found[key] for remark in value or ()), place
            else:
                assert_holds(found[key], value, f"{place}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), place
        for number, (one, other) in enumerate(zip(found, expected, strict=True)):
            assert_holds(one, other, f"{place}[{number}]")
    elif isinstance(expected, float | np.ndarray):
        assert np.allclose(found, expected, rtol=1e-9, atol=1e-12), place
    else:
        assert found == expected, place


def still_true(report, now):
    """An earlier report without its wording, and without the verdicts that its log cannot bear."""
    codes = {finding["code"] for finding in now["findings"]}
    report = {key: value for key, value in report.items() if key not in ("answer", "findings", "warnings")}
    if not now["propensities"]["are_wrong"] and "no_propensities" not in codes:
        return report | (
            {"verdict": report["verdict"] | {"winner": None}}
            if "events_as_unit" in codes and "verdict" in report
            else {}
        )
    assert now["verdict"] == {"supported": False, "winner": None}
    return without_lifts(
        {key: report[key] for key in report.keys() - {"verdict", "best", "losses", "training", "sweep", "ab_tests"}}
    )


def assert_findings_hold(now, report):
    codes, earlier = ({finding["code"] for finding in one.get("findings", ())} for one in (now, report))
    if now["live"] or not now["verdict"]["supported"]:
        earlier -= {"few_clicks", "small_sample", "too_close", "little_exploration", "biased_weights", "no_exploration"}
    assert earlier - {"uniform_assumed"} <= codes


def assert_answers_hold(found, expected):
    """The default policy's models are converted, so they keep their figures, and their scores only roughly."""
    policies = expected["report"]["policies"]
    kept = {key: without_converted(expected[key]) for key in expected.keys() - {"report"}}
    assert_holds(found, kept | {"report": still_true(expected["report"], found["report"])})
    assert_findings_hold(found["report"], expected["report"])
    for label in policies.keys() & expected["rankings"].keys() - kept["rankings"].keys():
        for (_, scores, _), (_, then, _) in zip(found["rankings"][label], expected["rankings"][label], strict=True):
            assert np.allclose(sorted(scores), sorted(then), atol=0.3), label


def assert_resumed_answers_hold(found, expected):
    """A converted policy goes on to make other choices than it would have."""
    report = expected["report"]
    if (unconverted := without_converted(report["policies"])) != report["policies"]:
        counts = {key: report[key] for key in ("events", "rejected")}
        own = {label: {key: result[key] for key in ("ctr", "matched")} for label, result in unconverted.items()}
        report = counts | {"policies": own}
    kept = {key: without_converted(expected[key]) for key in expected.keys() - {"report"}}
    assert_holds(found, kept | {"report": still_true(report, found["report"])})


def is_converted(label):
    return label.startswith(("hlinucb-pooled", "bold"))


def without_converted(by_label):
    return {label: value for label, value in by_label.items() if not is_converted(label)}


def comparable_rows(run, name):
    """Without what depends on the machine, the moment or the release, and with packed values unpacked."""
    if name == "events":
        return _events_by_segment(run)
    schema = {"segments": SEGMENTS, "progress": PROGRESS}.get(name)
    rows = (LocalTables(str(run)).marker_rows(name, schema) if schema else stored(run, name)).to_pylist()
    for row in rows:
        for column in (*TIMINGS, "files", "stream", "reward_flow", "late_rewards", "recipes", "traits", *_NEW_COLUMNS):
            row.pop(column, None)
        for column in {"settings", "encoding", "profile", "layouts", "models", "starts", "carousel"} & row.keys():
            row[column] = json.loads(row[column] or "{}")
        for record in [row, *(row.get("shared_state") or ())]:
            if "state" in record:
                record["state"] = np.frombuffer(record["state"])
        if "file" in row:
            row["file"] = row["file"].rpartition("/")[2]
    return rows


def _events_by_segment(run):
    """However they are divided into blocks."""
    batches = event_batches(stored(run, "events").select(EVENTS.names).cast(EVENTS).to_batches())
    rows = pa.Table.from_batches(batches, STORED_ROWS).select(EVENT_ROWS.names)
    return rows.sort_by([("segment", "ascending"), ("position", "ascending")]).to_pylist()


def assert_resumed_as_the_release_did(release, case, run):
    then = release / case.name / "resumed"
    upgrades = any(map(is_converted, banditlib.open_run(run).settings["policies"]))
    for name in (*ORDER, *LOG_ORDER, "segments", "progress"):
        found, expected = (comparable_rows(folder, name) for folder in (run, then))
        if upgrades and name in (*ORDER, "progress"):
            found, expected = (without_upgrade(rows, name) for rows in (found, expected))
        assert_holds(found, expected, name)
    if upgrades and (release / case.name / "out" / "progress").exists():
        assert_upgraded_whole(release / case.name / "out", run)


def without_upgrade(rows, name):
    """Without the converted policies. An upgrade also writes the others' state again, as rows of its own segment."""
    if name == "progress":
        for row in rows:
            row["shared_state"] = [one for one in row["shared_state"] or () if not is_converted(one["policy"])]
            del row["settings"], row["pairs"], row["layouts"], row["state_base"]
        return rows
    rows = [row for row in rows if not is_converted(row["policy"])]
    if name == "metrics":
        return rows
    return list({(row["policy"], row[ORDER[name][1]]): row | {"segment": None} for row in rows}.values())


def assert_upgraded_whole(before, after):
    """The earlier rows of metrics and progress are as they were, and no user, item or count of theirs is lost."""
    old, new = banditlib.open_run(before), banditlib.open_run(after)
    metrics, earlier = stored(after, "metrics"), stored(before, "metrics")
    assert (
        metrics.filter(metrics["segment"].to_numpy() < len(old.progress)).select(earlier.column_names).equals(earlier)
    )
    markers = [LocalTables(str(run.path)).marker_rows("progress", PROGRESS) for run in (old, new)]
    assert markers[1][: len(old.progress)].equals(markers[0])
    assert stored(after, "progress")["format_version"][-1].as_py() == 5
    assert not any("edition" in own for own in new.settings["policies"].values())
    then, now = (run.user_state.set_index(["policy", "user_id"])[["updates", "events"]] for run in (old, new))
    assert (now.loc[then.index] >= then).all(axis=None)
