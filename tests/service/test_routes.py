import re
import resource
import sys

import pytest

import banditlib
from banditlib.cli import main
from tests.service.running import records, served

CSV = "timestamp,user_id,item_id,reward\n" + "".join(
    f"{1_700_000_000 + n},u,{'ab'[n % 2]},{n % 2}\n" for n in range(40)
)


def make_run(folder):
    (folder / "log.csv").write_text(CSV)
    config = {"policies": {"ucb1": {}}, "learn_from": "all"}
    return banditlib.replay(folder / "log.csv", folder / "run", config=config, engine="embedded").path


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    make_run(folder)
    return folder


@pytest.fixture(scope="module")
def service(root):
    with served(root / "run", "--log", root / "traffic", "--exploration", 0, token="open sesame") as running:
        running.client.headers["Authorization"] = "Bearer open sesame"
        yield running


def test_an_answer_is_the_models_and_its_records_appear_whole(service, root):
    expected = banditlib.load_model(root / "run", exploration=0).rank("u", ["a", "b"], k=2)
    answer = service.rank(k=2, features={"plan": "naïve\n"}).json()
    assert (answer["items"], answer["scores"], answer["probability"]) == (["b", "a"], expected.scores, 1.0)
    assert service.client.post("/reward", json={"event_id": answer["event_id"], "reward": 1}).status_code == 200

    service.until(lambda: records(root / "traffic" / "rewards"))
    (decision,) = [one for one in records(root / "traffic" / "decisions") if one["event_id"] == answer["event_id"]]
    assert (decision["item_id"], decision["plan"], decision["model_version"]) == ("b", "naïve\n", 0)
    assert [(one["event_id"], one["reward"]) for one in records(root / "traffic" / "rewards")] == [
        (answer["event_id"], 1)
    ]


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/rank", b"", 400, "the body: Invalid JSON"),
        ("/rank", b'{"candidates": ["\xff"]}', 400, "the body: Invalid JSON"),
        ("/rank", b"[" * 5_000, 400, "the body: Invalid JSON"),
        ("/rank", b"[]", 400, "the body: Input should be an object"),
        ("/rank", b'{"exclude": ["a", "b"]}', 400, "exclude leaves no item"),
        ("/rank", b'{"usr": "u", "candidates": ["a"]}', 400, "usr: Extra inputs"),
        ("/rank", b'{"candidates": []}', 400, "there must be from 1 to 100,000 candidates"),
        ("/rank", b'{"candidates": ["a", null]}', 400, "a candidate must be an id"),
        ("/rank", b'{"candidates": ["a"], "k": 2}', 400, "k must be a whole number from 1 to the 1"),
        ("/rank", b'{"candidates": ["a"], "features": 3}', 400, "features must be a dict"),
        ("/rank", b'{"candidates": ["' + b"a" * 2**20 + b'"]}', 413, "and learn reads at most"),
        ("/rank", b" " * (2**22 + 1), 413, "the body has over 4,194,304 bytes"),
        ("/reward", b'{"event_id": "e", "reward": NaN}', 400, "reward: Input should be a finite number"),
        ("/rank", b'{"candidates": ["a", "null"]}', 400, "'null' stands for a missing value"),
        ("/rank", b'{"candidates": ["a", "1.2e+20"]}', 400, "1.2e+20 was rounded"),
        ("/rank", b'{"candidates": ["a"], "user": "1.23457E+11"}', 400, "was rounded"),
        ("/rank", b'{"candidates": ["a"], "user": [1]}', 400, "user must be an id"),
        ("/rank", b'{"candidates": ["a"], "features": {"userId": 3}}', 400, "cannot be named userId"),
        ("/reward", b'{"event_id": "e", "reward": 1e300}', 400, "reward: Input should be less than"),
        ("/reward", b'{"event_id": "e", "reward": 1, "outcomes": {"reward": 2}}', 400, "cannot be named reward"),
        ("/reward", b'{"event_id": "e"}', 400, "reward: Field required"),
        ("/reward", b'{"event_id": "e", "reward": 1, "never_shown": true}', 400, "cannot have earned anything"),
        ("/rank", b'{"candidates": ["a"], "event_id": "null"}', 400, "stands for a missing value"),
        ("/slate", b'{"candidates": ["a"]}', 400, "k: Field required"),
        ("/slate", b'{"candidates": %s, "k": 999}' % str(list(range(9_999))).encode(), 413, "each slot lists"),
        ("/reward", b'{"event_id": "", "reward": 1}', 400, "event_id: String should have at least 1"),
    ],
)
def test_a_bad_request_is_told_why_and_counted(service, route, body, status, cause):
    counter = f'errors_total{{route="{route}",status="{status}"}}'
    before = service.metric(counter)
    answer = service.client.post(route, content=body)
    assert (answer.status_code, cause in answer.json()["error"]) == (status, True), answer.text
    assert service.metric(counter) == before + 1


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer open", "Basic open sesame", b"Bearer \xe9"])
def test_only_health_and_the_documentation_need_no_token(service, header):
    routes = [("POST", "/rank"), ("POST", "/reward"), ("GET", "/metrics"), ("GET", "/health"), ("GET", "/docs")]
    statuses = [service.client.request(*route, headers={"Authorization": header}).status_code for route in routes]
    assert statuses == [401, 401, 401, 200, 200]


def test_a_retried_reward_has_the_same_record_with_its_outcomes(service, root):
    sent = {"event_id": "retried", "reward": 1, "timestamp": 1_700_000_000.5}

    def kept():
        return [one for one in records(root / "traffic" / "rewards") if one["event_id"] == "retried"]

    for _ in range(2):
        service.client.post("/reward", json=sent | {"outcomes": {"revenue": 12.5}})
    service.until(lambda: len(kept()) == 2)
    assert kept() == [sent | {"revenue": 12.5}] * 2


def test_a_wrong_method_is_refused_like_any_fault(service):
    answer = service.client.get("/rank")
    assert (answer.status_code, answer.json()) == (405, {"error": "GET /rank: Method Not Allowed"})


def test_metrics_count_what_the_model_has_not_seen(service):
    names = "unseen_users_total", "unseen_items_total", 'request_seconds_count{route="/rank"}'
    before = list(map(service.metric, names))
    service.rank()
    service.rank(user=None)
    service.rank(user="new", candidates=["a", "c", 7])
    assert [service.metric(name) - count for name, count in zip(names, before, strict=True)] == [1, 2, 3]
    assert service.metric("model_age_seconds") > 0


def test_openapi_describes_the_bodies(service):
    described = service.client.get("/openapi.json").json()
    assert described["paths"].keys() == {"/rank", "/slate", "/reward", "/health", "/metrics", "/report"}
    assert described["paths"]["/slate"]["post"]["security"] == [{"HTTPBearer": []}]
    request = described["paths"]["/rank"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert request["properties"].keys() == {"user", "candidates", "exclude", "k", "features", "explain", "event_id"}
    assert described["components"]["schemas"]["RankAnswer"]["properties"].keys() == {
        *service.rank(explain=True).json(),
        "arm",
    }


def test_the_documentation_needs_no_other_host(service):
    links = re.findall(r'(?:src|href)="([^"]+)"', service.client.get("/docs").text)
    assert len(links) > 1
    assert all(link.startswith("/") and service.client.get(link).is_success for link in links)


def test_health_fails_while_records_cannot_be_kept_and_recovers_without_traffic(root, tmp_path):
    with served(root / "run", "--log", tmp_path / "traffic") as own:
        (tmp_path / "traffic").rename(tmp_path / "away")
        assert (own.client.get("/health").status_code, own.health()["is_recording"]) == (503, False)
        (tmp_path / "away").rename(tmp_path / "traffic")
        assert own.client.get("/health").status_code == 200


def test_the_last_model_is_served_while_the_run_is_unreachable(tmp_path):
    with served(make_run(tmp_path)) as own:
        (tmp_path / "run").rename(tmp_path / "away")
        own.until(lambda: not own.health()["is_refreshing"])
        assert (own.rank().json()["model_version"], own.metric("failed_refreshes_total") > 0) == (0, True)
        (tmp_path / "away").rename(tmp_path / "run")
        (tmp_path / "later.csv").write_text(CSV.replace("17000", "17001"))
        config = {"policies": {"ucb1": {}}, "learn_from": "all"}
        banditlib.replay(tmp_path / "later.csv", tmp_path / "run", config=config, engine="embedded")
        own.until(lambda: own.health()["is_refreshing"] and own.rank().json()["model_version"] == 1)
        assert "--log or --kafka" in own.client.post("/reward", json={"event_id": "e", "reward": 1}).json()["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's files")
def test_a_full_disk_and_a_crash_lose_no_answered_request(root, tmp_path):
    with served(root / "run", "--log", tmp_path) as own:
        resource.prlimit(own.process.pid, resource.RLIMIT_FSIZE, (1_000, 1_000))  # It cuts the fifth record short.
        answers = [own.rank() for _ in range(30)]
        assert own.client.get("/health").status_code == 503
        own.process.kill()
    assert {answer.status_code for answer in answers} == {200, 503}
    with served(root / "run", "--log", tmp_path):
        answered = [answer.json()["event_id"] for answer in answers if answer.is_success]
        assert [record["event_id"] for record in records(tmp_path / "decisions")] == answered


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--log", "s3a://bucket/traffic"], "--log needs a local folder"),
        (["--log", "a", "--kafka", "b"], "and not both"),
        (["--workers", "0"], "must be above 0"),
        (["--policy", "nope"], "has no policy 'nope'"),
        (["--learn"], "holds a replay"),
        (["--config", "any.toml"], "needs --learn"),
        (["--learn", "--kafka", "b"], "neither --kafka nor --segment"),
        (["--port", "70000"], "cannot listen on port 70000"),
    ],
)
def test_a_service_that_cannot_start_says_why(root, capsys, options, cause):
    assert main(["serve", str(root / "run"), *options]) == 1
    assert cause in capsys.readouterr().err
