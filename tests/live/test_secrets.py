"""No secret reaches a message, a log, a table or a report."""

import pickle
import traceback
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import banditlib
from banditlib.cli import main
from banditlib.config import load_config
from banditlib.core.errors import BanditError, redact
from banditlib.engines.spark.query import failure_message
from tests.live.traffic import as_learnt, as_sent, learn, visits

SECRET = "hunter2xyz"
MODULE = "org.apache.kafka.common.security.plain.PlainLoginModule"
JAAS = f'{MODULE} required username="svc" password="{SECRET}";'
TOPIC = {"kafka": "127.0.0.1:9092", "topic": "t"}


def shown(error):
    """All that an uncaught error prints, less the lines of source code."""
    return "".join(traceback.format_exception(error, limit=0)) + repr(error)


@pytest.mark.parametrize(
    "source",
    [
        TOPIC | {"options": {"kafka.sasl.jaas.config": [JAAS]}},
        TOPIC | {"options": {"kafka.ssl.key.password": [SECRET]}},
        TOPIC | {"options": {"anything": [SECRET]}},
        TOPIC | {"options": f"kafka.ssl.key.password {SECRET}"},
        TOPIC | {"password": SECRET},
        TOPIC | {"max_per_batch": SECRET},
        [TOPIC | {"options": {"kafka.ssl.key.password": SECRET}}],
        {"kafka": "127.0.0.1:9092", "options": {"kafka.sasl.jaas.config": JAAS}},
        {"kafka": f"svc:{SECRET}@127.0.0.1:9092", "topic": "t"},
        {"folder": f"s3a://key:a/b+{SECRET}@bucket/in"},
        f"kafka://svc:{SECRET}@127.0.0.1/t",
    ],
)
def test_a_refused_setting_is_not_quoted(source):
    with pytest.raises(banditlib.BanditError, match=r"live\.impressions") as error:
        load_config({"live": {"impressions": source}})
    assert SECRET not in shown(error.value) + str(error.value.__context__)


def test_dotted_options_are_joined_and_never_printed():
    config = load_config({"live": {"impressions": TOPIC}}, {"live.impressions.options.kafka.sasl.jaas.config": JAAS})
    assert config.live.impressions.options == {"kafka.sasl.jaas.config": JAAS}
    assert SECRET not in repr(config) + str(config)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--set", SECRET],
        ["--set", "live.impressions.options.kafka.ssl.key.password", SECRET],
        ["--set", "live.impressions.options.kafka.ssl.key.password=two", SECRET],
        ["--set", f"live.impressions.options.kafka.sasl.jaas.config={MODULE}", "required", f"password={SECRET}"],
        ["--set", f"live.impressions.options.kafka.ssl.key.password=['{SECRET}']"],
        ["--set", f"window.password={SECRET}"],
        [f"--password={SECRET}"],
        ["--out", f"viewfs://key:{SECRET}@bucket/run"],
        ["--config", f'password = "{SECRET}"'],
    ],
)
def test_the_command_line_does_not_echo_one(arguments, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # `learn` would take over this process's SIGTERM.
    config = tmp_path / "live.toml"
    config.write_text(f'[live.impressions]\nfolder = "{tmp_path}"')
    try:
        code = main(["learn", "--config", str(config), "--out", str(tmp_path / "run"), *arguments])
    except SystemExit as stop:
        code = stop.code
    printed = capsys.readouterr()
    assert (code > 0, "error" in printed.err, SECRET in printed.out + printed.err) == (True, True, False)


@pytest.mark.parametrize(
    "text",
    [
        JAAS,
        repr({"kafka.ssl.keystore.password": f"a b {SECRET}"}),
        repr({"kafka.sasl.jaas.config": JAAS}),
        f"Map(fs.s3a.secret.key={SECRET}, path=x)",
        f"cannot open https://host/file?sv=1&sig={SECRET}&se=2",
        f"bad option sasl.password=ab/{SECRET}+c",
        f"bad option fs.azure.account.key.shop.dfs.core.windows.net={SECRET}",
        f"no such folder: ftp://user:p@ss/{SECRET}@host/in",
    ],
)
def test_what_is_written_like_one_is_hidden_in_any_error(text):
    error = pickle.loads(pickle.dumps(banditlib.BanditError(text)))
    assert SECRET not in str(error)
    assert str(error).startswith(text[:4])


@pytest.mark.parametrize(
    "text",
    [
        "abfss://container@account.dfs.core.windows.net/in",
        "hdfs://host:8020/in/user@example.org",
        "the columns found are 'token', 'password'",
        "cannot read /data/has_token=true/a.csv",
        "cannot read /data/secret: Permission denied",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text


def test_a_word_of_a_secret_option_is_hidden_in_sparks_errors():
    options = {"kafka.sasl.jaas.config": f"{MODULE} required password=my {SECRET}#1;", "kafka.sasl.mechanism": "PLAIN"}
    secrets = load_config({"live": {"impressions": TOPIC | {"options": options}}}).live.secrets
    message = failure_message(ConnectionError(f"PLAIN: Value not specified for key '{SECRET}'"), secrets)
    assert "PLAIN: Value not specified for key '***'" in message


@pytest.mark.parametrize("piece", ["s3c-r3t", "xy7"])
def test_no_piece_of_a_password_is_quoted_from_a_jaas_setting(piece):
    message = failure_message(ConnectionError(f"Value not specified for key '{piece}' in JAAS config"))
    assert "Value not specified for key '***' in JAAS config" in message
    assert piece not in str(BanditError(f"Invalid login module control flag '{piece}' in JAAS config"))
    cause = f"'clicks' failed: Value not specified for key '{piece}' in JAAS config"
    assert redact(cause, ["config"]) == "'clicks' failed: Value not specified for key '***' in JAAS ***"


@pytest.mark.long
def test_kafkas_own_errors_and_all_that_is_stored_hold_none(spark, broker, tmp_path, caplog):
    topic = broker.create_topic()
    source = {"kafka": broker.address, "topic": topic, "max_per_batch": 10}
    malformed = {"kafka.sasl.jaas.config": f"{MODULE} required password=my {SECRET};"}
    malformed |= {"kafka.security.protocol": "SASL_PLAINTEXT", "kafka.sasl.mechanism": "PLAIN"}
    malformed |= {"fetchOffset.numRetries": 1, "fetchOffset.retryIntervalMs": 1}
    with pytest.raises(banditlib.BanditError, match="KafkaAdminClient") as error:
        learn(tmp_path, restarts=0, impressions=source | {"options": malformed})
    assert SECRET not in shown(error.value)

    broker.send(topic, visits(10))
    unused = {"kafka.sasl.jaas.config": JAAS, "kafka.ssl.keystore.password": SECRET}
    run = learn(tmp_path, impressions=source | {"options": unused})
    assert as_learnt(run) == as_sent(visits(10))
    assert SECRET not in str(banditlib.report(run)) + caplog.text
    for file in filter(Path.is_file, (tmp_path / "run").rglob("*")):
        content = str(pq.read_table(file).to_pylist()).encode() if file.suffix == ".parquet" else file.read_bytes()
        assert SECRET.encode() not in content, file
