"""Kafka as a source: what is learnt is what was sent, and the rest is said."""

import json

import pytest

import banditlib
from banditlib.core.notices import Code
from tests.live.traffic import as_learnt, as_sent, impression, learn, split_rewards, visits
from tests.live.versions import notices


@pytest.mark.long
def test_backlogs_with_transactions_tombstones_frames_and_a_stray_time_keep_every_click(
    traffic_goes_on, spark, broker, tmp_path
):
    sent = list(visits(100))
    impressions, clicks = split_rewards(sent)
    shown, clicked = broker.create_topic(1), broker.create_topic(2)
    framed = [b"\x00\x00\x00\x00\x07" + json.dumps(message).encode() for message in impressions]
    broker.send(shown, [None, impression("far later", 10**6), *framed, None], partitions=1)

    producer = broker.producer({"transactional.id": "clicks"})
    producer.init_transactions(60)
    for number, click in enumerate(clicks):  # Each uses five offsets.
        for values, end in (([9, 9], producer.abort_transaction), ([1], producer.commit_transaction)):
            producer.begin_transaction()
            for value in values:
                producer.produce(clicked, json.dumps(click | {"reward": value}), partition=number % 2)
            producer.flush(60)
            end(60)

    run = learn(
        tmp_path,
        wait_seconds=5,
        impressions={"kafka": broker.address, "topic": shown, "max_per_batch": 60},
        rewards={"kafka": broker.address, "topic": clicked, "max_per_batch": 2 * len(clicks)},
    )
    assert as_learnt(run) == as_sent(sent)
    assert (len(run.rejects), notices(run)) == (0, {(Code.TOMBSTONES, ""): 2})
    assert run.progress["events"][1] > 0  # It learns while it catches up.


@pytest.mark.long
def test_lost_offsets_are_named_and_recorded_once(spark, broker, tmp_path):
    sent = list(visits(100))
    topic = broker.create_topic(2)
    source = {"kafka": broker.address, "topic": topic}
    going_on = source | {"options": {"failOnDataLoss": False}}
    broker.send(topic, sent[:20])
    learn(tmp_path, impressions=source)

    broker.send(topic, sent[20:60])
    broker.expire(topic, 1, before_offset=25)
    first_loss = f"topic {topic} partition 1 offsets 10 to 24"
    advice = "set live.impressions.options.failOnDataLoss = false"
    for _ in range(2):
        with pytest.raises(banditlib.BanditError, match=f"{first_loss} .* {advice}"):
            learn(tmp_path, impressions=source)
        (warning,) = [text for text in banditlib.report(tmp_path / "run")["warnings"] if first_loss in text]
        assert "15 times" in warning

    broker.send(topic, sent[60:80])
    broker.expire(topic, 0, before_offset=40)  # All that it had.
    run = learn(tmp_path, impressions=going_on | {"max_per_batch": 40})
    assert as_learnt(run) == as_sent(sent[:20] + sent[51:80:2])
    second_loss = f"topic {topic} partition 0 offsets 10 to 39"
    assert notices(run) == {(Code.LOST_OFFSETS, first_loss): 15, (Code.LOST_OFFSETS, second_loss): 30}


@pytest.mark.long
def test_a_job_goes_on_from_its_markers_and_finds_a_partition_that_came_meanwhile(spark, broker, tmp_path):
    sent, topic = list(visits(60)), broker.create_topic(1)
    source = {"kafka": broker.address, "topic": topic, "options": {"startingOffsets": "latest"}}
    broker.send(topic, sent[:10], partitions=1)
    learn(tmp_path, impressions=source)
    broker.send(topic, sent[10:30], partitions=1)
    learn(tmp_path, impressions=source)
    assert len(learn(tmp_path, impressions=source).progress) == 3  # Nothing new makes no segment.

    broker.add_partitions(topic, 2)
    broker.send(topic, sent[30:])
    run = learn(tmp_path, impressions=source)
    assert (as_learnt(run), len(run.rejects), notices(run)) == (as_sent(sent[10:]), 0, {})
