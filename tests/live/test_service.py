"""The loop through HTTP: what a service answers is what `learn` learns."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

import banditlib
from tests.live.traffic import drop_file
from tests.service.running import served
from tests.service.test_routes import make_run


@contextmanager
def visitors(service, answered):
    """Four clients, until the end or until the service is gone. Each visit has a user of its own."""
    stop = threading.Event()

    def visit(client):
        while not stop.wait(0.02):
            user = f"{client}-{len(answered)}"
            try:
                answer = service.rank(user=user).raise_for_status().json()
                answered[user] = answer | {"reward": 0.0}
                if answer["items"] == ["b"]:
                    service.client.post(
                        "/reward", json={"event_id": answer["event_id"], "reward": 1}
                    ).raise_for_status()
                    answered[user]["reward"] = 1.0
            except httpx.TransportError:
                return

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(visit, number) for number in range(4)]
        try:
            yield
        finally:
            stop.set()
    for client in clients:
        client.result()


@pytest.mark.parametrize("sink", ["folders", "Kafka"])
@pytest.mark.long
def test_each_answered_request_is_learnt_once_across_a_refresh_a_rollback_and_a_restart(request, tmp_path, sink):
    run, traffic, answered = tmp_path / "run", tmp_path / "traffic", {}
    streams = {"impressions": "decisions", "rewards": "rewards"}
    if sink == "Kafka":
        _, broker = map(request.getfixturevalue, ("spark", "broker"))
        options = ["--kafka", broker.address, "--topic-prefix", tmp_path.name]
        sources = {name: {"kafka": broker.address, "topic": f"{tmp_path.name}-{own}"} for name, own in streams.items()}
        for source in sources.values():
            broker.send(source["topic"], [b"opens the topic"])
    else:
        options = ["--log", traffic, "--workers", 2]
        sources = {name: {"folder": str(traffic / own)} for name, own in streams.items()}
        for own in streams.values():
            (traffic / own).mkdir(parents=True)
            drop_file(traffic / own, "0.jsonl", ["opens the folder"])
    config = {"policies": {"ucb1": {}}, "live": sources | {"wait_seconds": 1}}

    def until_served(service, learnt):
        version = len(learnt.progress) - 1
        service.until(lambda: any(one["model_version"] == version for one in list(answered.values())))

    first = banditlib.learn(config, run, drain=True)
    with served(run, *options) as service, visitors(service, answered):
        until_served(service, first)
        until_served(service, banditlib.rollback(run, 0))
        service.until(lambda: len(answered) > 300)
        until_served(service, banditlib.learn(config, run, drain=True))
        service.stop()  # With requests in flight.
    with served(run, *options) as service:
        before = len(answered)
        with visitors(service, answered):
            service.until(lambda: len(answered) > before + 50)
        assert service.metric('request_seconds_count{route="/rank"}') == len(answered) - before
        service.stop()
    threading.Event().wait(1)

    learnt = banditlib.learn(config, run, drain=True)
    events = Counter(learnt.events[["user_id", "item_id", "reward"]].itertuples(index=False, name=None))
    assert events == Counter((user, one["items"][0], one["reward"]) for user, one in answered.items())
    assert learnt.user_state["updates"].sum() == len(answered)
    assert len(learnt.rejects) == 2


def test_a_job_that_is_not_given_the_rewards_rejects_the_decisions_and_learns_no_zeros(tmp_path):
    traffic = tmp_path / "traffic"
    with served(make_run(tmp_path), "--log", traffic) as service:
        answer = service.rank().json()
        service.client.post("/reward", json={"event_id": answer["event_id"], "reward": 1}).raise_for_status()
        service.stop()

    config = {"policies": {"ucb1": {}}, "live": {"impressions": {"folder": str(traffic / "decisions")}}}
    run = banditlib.learn(config, tmp_path / "live", drain=True)
    assert run.progress["events"].sum() == 0
    (reason,) = run.rejects["reason"]
    assert "no column 'reward'" in reason
