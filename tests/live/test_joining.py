import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditlib.core.markers import DUPLICATE_MESSAGE, NEVER_SHOWN, Horizons
from banditlib.core.messages import ID_BUCKET, PARSER_OUTPUT
from banditlib.engines.live import Clock, JoinShare
from banditlib.formats.messages.columns import id_buckets
from banditlib.formats.table.settings import TableSettings
from banditlib.live.id_index import IndexView
from banditlib.live.join import LATE_IMPRESSION, LATE_REWARD, LATE_WITHDRAWAL, ORPHAN, UNPLACED, UNSHOWN_REWARD
from banditlib.live.joiner import Joiner, StoredMessages
from banditlib.store.open_log import DataFile
from banditlib.store.storage import Disk

WAIT, ATTRIBUTION, LEAD = 3, 10, 2
AGES = (WAIT, ATTRIBUTION, ATTRIBUTION + LEAD, 2 * ATTRIBUTION + LEAD + 20)
CLOCKS = (-1000, 20, 35, 200)


def arrivals():
    """(id, is_reward, time, reward, line) in three batches: out of order, repeated, early, late and alone."""
    rng = np.random.default_rng(0)
    batches = [[], [], []]
    for line in range(1500):
        is_reward, event = bool(rng.integers(2)), int(rng.integers(500))
        time = event % 30 + 9 + (int(rng.integers(-3, 14)) if is_reward else 0)
        batches[rng.integers(3)].append((f"e{event}", is_reward, time, float(line), line))
    return batches


def slow_join(batches):
    """One message at a time, with dictionaries. Returns each impression's reward, and each reject's reason."""
    impressions, rewards, learnt, rejects = {}, {}, {}, {}
    for batch, before, after in zip(batches, CLOCKS, CLOCKS[1:], strict=False):
        seen = {(event, False) for event in impressions} | {(event, True) for event in rewards}
        for event, is_reward, time, value, line in sorted(batch, key=lambda row: (row[1], row[2], -row[3])):
            shown = impressions.get(event)
            if (event, is_reward) in seen:
                rejects[line] = DUPLICATE_MESSAGE
            elif not is_reward and time + ATTRIBUTION <= before:
                rejects[line] = LATE_IMPRESSION
            elif not is_reward:
                impressions[event] = time
            elif shown is not None and (shown + ATTRIBUTION <= before or not -LEAD <= time - shown <= ATTRIBUTION):
                rejects[line] = LATE_REWARD
            else:
                rewards[event] = time, value, line
            seen.add((event, is_reward))
        fitting = {
            e for e, (time, _, _) in rewards.items() if -LEAD <= time - impressions.get(e, np.inf) <= ATTRIBUTION
        }
        for event, time in impressions.items():
            if time + WAIT <= after:
                learnt[event] = rewards[event][1] if event in fitting else 0.0
        for event, (time, _, line) in list(rewards.items()):
            if event not in fitting and time + ATTRIBUTION + LEAD <= after:
                rejects[line] = ORPHAN
                if any(row[4] == line for row in batch):
                    del rewards[event]  # What is rejected on arrival is not remembered.
    return learnt, rejects


def parsed(batch):
    keys = ("event_id", "is_reward", "time", "reward", "line", "item_id", "never_shown")
    rows = [{"item_id": "-", "file": "f", "is_learnt": False} | dict(zip(keys, row, strict=False)) for row in batch]
    table = pa.Table.from_pylist([row | {"time": row["time"] * 10**6} for row in rows], PARSER_OUTPUT)
    return table.set_column(PARSER_OUTPUT.get_field_index(ID_BUCKET), ID_BUCKET, id_buckets(table)).to_batches()


@pytest.fixture
def amended():
    return []


@pytest.fixture(params=[1, 3])
def run_batches(request, tmp_path, amended):
    """What each event has earned in the end, and the rejects. The number of tasks changes from batch to batch."""

    def run(batches, joined, rule=None):
        files, index, due, rejects = [], [], [], []
        for segment, (batch, before, after) in enumerate(zip(batches, CLOCKS, CLOCKS[1:], strict=False)):
            was, now = (Horizons(*((time - age) * 10**6 for age in AGES)) for time in (before, after))
            clock = Clock(before * 10**6, after * 10**6, was, now, ATTRIBUTION * 10**6, LEAD * 10**6)
            stored = StoredMessages(IndexView(Disk(), str(tmp_path), list(index)), list(files))
            joiner = Joiner(segment, clock, joined, False, TableSettings(combine_rewards=rule), (), stored)
            tasks = request.param - segment % request.param
            for number in range(tasks):
                rows, entries, decided, _ = joiner.join(JoinShare(parsed(batch), number, tasks))
                ids = rows.brief["event_id"].to_pylist()
                due += [(ids[row], decided.earned[0, row]) for row in np.flatnonzero(decided.due)]
                for row in np.flatnonzero(decided.rewards.amended) if joined else ():
                    due[due.index((ids[row], decided.rewards.earlier[0, row]))] = ids[row], decided.earned[0, row]
                    amended.append(ids[row])
                rejects += [(line, reason) for reason, mask in decided.rejected.items() for line in entries.line[mask]]
                if len(kept := np.flatnonzero(decided.keep)):
                    messages = rows.whole(kept).sort_by("time")
                    bounds = [{ID_BUCKET: end(messages[ID_BUCKET].to_pylist())} for end in (min, max)]
                    files.append(DataFile.of(str(tmp_path / f"{segment}-{number}.parquet"), 0, *bounds))
                    pq.write_table(messages, files[-1].path, row_group_size=20)
                    index += IndexView(Disk(), str(tmp_path)).write([entries.take(kept)], was.forgotten)
        return due, rejects

    return run


def test_the_join_matches_the_slow_reference_and_accounts_for_every_message(run_batches, amended):
    batches = arrivals()
    learnt, rejects = slow_join(batches)
    due, found = run_batches(batches, joined=True)
    assert sorted(due) == sorted(learnt.items())
    assert sorted(found) == sorted(rejects.items())
    assert set(rejects.values()) == {DUPLICATE_MESSAGE, LATE_IMPRESSION, LATE_REWARD, ORPHAN}
    assert len(amended) > 5
    assert len(due) + sum(value > 0 for _, value in due) + len(found) == 1500


def test_one_stream_is_learnt_at_once_and_only_ids_make_duplicates(run_batches):
    first = [("a", False, 19, 1.0, 0), ("a", False, 19, 1.0, 1), (None, False, 19, 2.0, 2), (None, False, 19, 2.0, 2)]
    second = [("a", False, 19, 1.0, 3), ("old", False, -35, 1.0, 4), (None, False, -35, 3.0, 5)]
    due, rejects = run_batches([first, second], joined=False)
    assert sorted(value for _, value in due) == [1, 2, 2, 3]
    assert sorted(rejects) == [(1, DUPLICATE_MESSAGE), (3, DUPLICATE_MESSAGE), (4, LATE_IMPRESSION)]


def test_one_stream_keeps_each_item_of_a_page_once(run_batches):
    first = [("p", False, 19, 1.0, 0, "a"), ("p", False, 19, 2.0, 1, "b")]
    second = [("p", False, 19, 2.0, 2, "b"), ("p", False, 19, 3.0, 3, "c")]
    due, rejects = run_batches([first, second], joined=False)
    assert sorted(value for _, value in due) == [1, 2, 3]
    assert rejects == [(2, DUPLICATE_MESSAGE)]


def test_only_the_reward_of_a_page_must_name_its_item(run_batches):
    page = [("p", False, 19, 0.0, line, item) for line, item in enumerate("abcc")]
    first = [*page, ("p", True, 18, 5.0, 4, "a"), ("lone", False, 19, 0.0, 5, "a")]
    second = [("p", True, 21, 7.0, 6, "b"), ("p", True, 21, 9.0, 7), ("lone", True, 21, 3.0, 8)]
    due, rejects = run_batches([first, second, []], joined=True)
    assert sorted(due) == [("lone", 3), ("p", 0), ("p", 5), ("p", 7)]
    assert sorted(rejects) == [(3, DUPLICATE_MESSAGE), (7, UNPLACED)]


def test_a_reward_that_names_an_item_is_never_credited_to_another(run_batches):
    first = [("e", False, 19, 0.0, 0, "a"), ("e", True, 19, 5.0, 1, "b"), ("f", False, 19, 0.0, 2, "a")]
    due, rejects = run_batches([first, [("f", True, 21, 3.0, 3, "a"), ("f", True, 21, 4.0, 4)], []], joined=True)
    assert sorted(due) == [("e", 0), ("f", 4)]
    assert sorted(rejects) == [(1, UNPLACED), (3, DUPLICATE_MESSAGE)]


def withdrawal(event, time, line, item="-"):
    return event, True, time, 0.0, line, item, True


def test_a_page_or_a_slot_that_was_never_shown_is_not_learnt_even_by_a_late_reward(run_batches):
    pages = [(page, False, 19, 0.0, 2 * n + slot, "ab"[slot]) for n, page in enumerate("pq") for slot in (0, 1)]
    first = [*pages, withdrawal("p", 19, 4), withdrawal("early", 19, 5)]
    second = [withdrawal("q", 20, 6, "b"), withdrawal("p", 20, 7), ("q", True, 21, 1.0, 8, "a")]
    second += [("early", False, 20, 0.0, 9, "a"), ("r", False, 30, 0.0, 10, "a"), withdrawal("r", 30, 11)]
    third = [("r", True, 31, 1.0, 12)]
    due, rejects = run_batches([first, second, third], joined=True)
    assert due == [("q", 1)]
    never_shown = [(line, NEVER_SHOWN) for line in (0, 1, 3, 9, 10)]
    assert sorted(rejects) == sorted([*never_shown, (7, DUPLICATE_MESSAGE), (12, UNSHOWN_REWARD)])


def test_a_decision_that_is_learnt_already_stays_so(run_batches):
    second = [withdrawal("e", 18, 1), withdrawal("nothing", 18, 2), ("e", True, 19, 1.0, 3)]
    due, rejects = run_batches([[("e", False, 16, 0.0, 0, "a")], second, []], joined=True)
    assert due == [("e", 1)]
    assert sorted(rejects) == [(1, LATE_WITHDRAWAL), (2, ORPHAN)]


@pytest.mark.parametrize(("rule", "earned"), [("first", 2), ("last", 1), ("sum", 8), ("max", 5)])
def test_rewards_of_several_batches_are_combined_by_their_times(run_batches, rule, earned):
    first = [("a", False, 19, 0.0, 0), ("a", True, 21, 5.0, 1), ("b", False, 19, 0.0, 2)]
    second = [("a", True, 22, 1.0, 3), ("a", True, 20, 2.0, 4), ("a", True, 21, 5.0, 5), ("a", True, 30, 9.0, 6)]
    due, rejects = run_batches([first, second], joined=True, rule=rule)
    assert sorted(due) == [("a", earned), ("b", 0)]
    assert sorted(rejects) == [(5, DUPLICATE_MESSAGE), (6, LATE_REWARD)]
