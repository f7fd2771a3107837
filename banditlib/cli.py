"""The `banditlib` command. Each subcommand only passes its arguments to the function of the same name."""

import argparse
import json
import signal
import sys
import threading
import tomllib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import banditlib
from banditlib.core.errors import HIDDEN, BanditError, redact
from banditlib.core.process import tune_own_process

if TYPE_CHECKING:
    from banditlib.reporting.run import Run


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    if arguments is None:  # The process is this command's own.
        tune_own_process()
    try:
        options.action(options)
    except (BanditError, OSError) as error:
        print(f"banditlib: error: {redact(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(
            "banditlib: interrupted; ingest, replay, learn, rollback and erase resume when run again", file=sys.stderr
        )
        return 130
    return 0


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        if getattr(options, "set", None):  # The shell may have split a secret at its spaces.
            unknown = [word.partition("=")[0] if word.startswith("--") else HIDDEN for word in unknown]
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return options


def _generate(options: argparse.Namespace) -> None:
    files = banditlib.generate(options.directory, options.events, options.days, options.seed, progress=True)
    print(f"Wrote {options.events:,} synthetic events to {len(files)} file(s) in {options.directory}")


def _ingest(options: argparse.Namespace) -> None:
    totals = banditlib.ingest(options.inputs, options.out, **_input_options(options), **_job_options(options))
    print(f"{options.out} holds {totals['events']:,} events; {totals['rejected']:,} lines were rejected")


def _replay(options: argparse.Namespace) -> None:
    stop = _stop_on_sigterm() if options.follow else None
    shared = _input_options(options) | _job_options(options)
    run = banditlib.replay(
        options.inputs, options.out, policies=options.policy, follow=options.follow, stop=stop, **shared
    )
    _show_finished(run)


def _learn(options: argparse.Namespace) -> None:
    banditlib.learn(options.config, options.out, drain=options.drain, stop=_stop_on_sigterm(), **_job_options(options))


def _rollback(options: argparse.Namespace) -> None:
    run = banditlib.rollback(options.run, options.to, master=options.master, engine=options.engine, progress=True)
    print(f"Rolled {run.path} back to {options.to}. Services take that model with their next refresh")


def _erase(options: argparse.Namespace) -> None:
    found = banditlib.erase(options.run, options.users, master=options.master, engine=options.engine, progress=True)
    counts = ", ".join(f"{found[kind]:,} {kind}" for kind in ("events", "messages", "rejects"))
    print(f"Erased from {options.run}: the models of {found['users']:,} of {len(set(options.users)):,} users, {counts}")
    for heading, key in (("Out of reach", "out_of_reach"), ("What stays", "stays")):
        print(f"{heading}:", *found[key], sep="\n  - ")


def _serve(options: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(options).items() if name not in ("action", "version")}
    given["arms"] = _shares(options.arms)
    banditlib.serve(**given, progress=True)


def _shares(arms: list[str] | None) -> dict[str, float] | None:
    shares = {}
    for arm in arms or ():
        name, _, share = arm.rpartition("=")
        if name in shares:
            raise BanditError(f"--arm names {name} twice")
        try:
            shares[name] = float(share)
        except ValueError:
            raise BanditError(f"--arm needs NAME=SHARE, such as control=0.5, and not {arm!r}") from None
    return shares or None


def _stop_on_sigterm() -> threading.Event:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    return stop


def _experiment(options: argparse.Namespace) -> None:
    banditlib.experiment(options.file, options.out, data=options.data, policies=options.policy, **_job_options(options))
    _show_finished(options.out)


def _report(options: argparse.Namespace) -> None:
    from banditlib.reporting.run import Run
    from banditlib.reporting.text import render
    from banditlib.store.paths import normalise

    names = ("html", "choose_share", "trust_estimates", "reward_min", "reward_max")
    summary = banditlib.report(options.run, **{name: getattr(options, name) for name in names if name in options})
    run = options.run if isinstance(options.run, Run) else Run(normalise(options.run))
    print(json.dumps(summary, allow_nan=False) if options.json else render(summary, run))


def _show_finished(run: "str | Run") -> None:
    """The job has succeeded even if its tables are on a file system that only Spark can read, or still empty."""
    try:
        _report(argparse.Namespace(run=run, json=False))
    except BanditError as error:
        print(f"banditlib: finished, with no report: {error}", file=sys.stderr)


def _input_options(options: argparse.Namespace) -> dict[str, Any]:
    return {"config": options.config, "format": options.format, "items": options.items}


def _job_options(options: argparse.Namespace) -> dict[str, Any]:
    return {"overrides": dict(options.set), "master": options.master, "engine": options.engine, "progress": True}


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("expected KEY=VALUE, and there is no '='")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value  # A bare word, whose quotes the shell may have eaten.


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _Parser(prog="banditlib", description=banditlib.__doc__)
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Any, purpose: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, parents=parents, allow_abbrev=False)
        added.set_defaults(action=action)
        return added

    engine = argparse.ArgumentParser(add_help=False)
    engine.add_argument("--master", metavar="URL", help="the Spark master (default: all local cores)")
    engine.add_argument(
        "--engine",
        choices=["auto", "embedded", "spark"],
        help="embedded needs no Java; auto, the default, picks it for small local input",
    )

    job = argparse.ArgumentParser(add_help=False, parents=[engine])
    job.add_argument("--out", required=True, help="the folder for the Delta tables")
    job.add_argument("--set", action="append", default=[], type=_assignment, metavar="KEY=VALUE", help="a setting")

    reading = argparse.ArgumentParser(add_help=False)
    reading.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or globs")
    reading.add_argument("--config", metavar="FILE", help="a TOML configuration")
    reading.add_argument(
        "--format", choices=["yahoo", "open-bandit", "table", "dsjson", "vw"], help="default: told from the names"
    )
    reading.add_argument("--items", metavar="FILE", help="a table of item features")

    choosing = argparse.ArgumentParser(add_help=False)
    choosing.add_argument("--policy", action="append", metavar="NAME", help="a policy to run; may be repeated")

    generate = command("generate", _generate, "write a synthetic click log in R6A's format")
    generate.add_argument("directory", metavar="DIR")
    generate.add_argument("--events", type=int, required=True, metavar="N")
    generate.add_argument("--days", type=int, metavar="D", help="one file each (default: 4.6 M events a day)")
    generate.add_argument("--seed", type=int, default=0, metavar="S")

    command("ingest", _ingest, "parse a click log once, to replay it many times", reading, job)

    replay = command("replay", _replay, "evaluate policies on files or an ingested log", reading, job, choosing)
    replay.add_argument("--follow", action="store_true", help="keep watching for new input")

    learn = command("learn", _learn, "learn from live traffic until stopped", job)
    learn.add_argument("--config", required=True, metavar="FILE", help="a TOML configuration with a [live] section")
    learn.add_argument("--drain", action="store_true", help="learn what is there now, and stop")

    rollback = command("rollback", _rollback, "make a live run's model what it was, as a new commit", engine)
    rollback.add_argument("run", metavar="RUN")
    rollback.add_argument(
        "--to", required=True, metavar="SEGMENT", help="a segment, or a time such as 2025-03-01T14:00Z"
    )

    erase = command("erase", _erase, "remove people from the files of a run or a log", engine)
    erase.add_argument("run", metavar="RUN")
    erase.add_argument("--user", dest="users", required=True, nargs="+", action="extend", metavar="ID")

    serve = command("serve", _serve, "answer /rank, /slate and /reward over HTTP until stopped")
    serve.add_argument("run", metavar="RUN")
    serve.add_argument("--learn", action="store_true", help="make the run if there is none, and learn from the traffic")
    serve.add_argument("--config", metavar="FILE", help="a TOML configuration for --learn")
    serve.add_argument("--policy", metavar="NAME", help="needed if the run has several")
    serve.add_argument("--log", metavar="DIR", help="write the records to DIR/decisions and DIR/rewards")
    serve.add_argument("--kafka", metavar="SERVERS", help="or to the topics PREFIX-decisions and PREFIX-rewards")
    serve.add_argument("--topic-prefix", default="banditlib", metavar="PREFIX", help="default: %(default)s")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s; BANDITLIB_TOKEN sets a bearer token")
    serve.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    serve.add_argument("--workers", type=int, default=1, metavar="N", help="processes (default: %(default)s)")
    serve.add_argument("--exploration", type=float, default=0.05, metavar="SHARE", help="default: %(default)s")
    serve.add_argument("--segment", type=int, metavar="N", help="serve this version, and never refresh")
    serve.add_argument("--refresh-seconds", type=float, default=1.0, metavar="S", help="default: %(default)s")
    serve.add_argument(
        "--arm",
        action="append",
        dest="arms",
        metavar="NAME=SHARE",
        help="of an A/B test: a policy, POLICY@SEGMENT, control or random; the others are compared with the first",
    )
    serve.add_argument("--ab-test", metavar="NAME", help="a new name splits the users anew (default: main)")

    experiment = command("experiment", _experiment, "run one of the paper's experiments", job, choosing)
    experiment.add_argument("file", metavar="FILE")
    experiment.add_argument("--data", metavar="DIR", help="the folder with the data set")

    report = command("report", _report, "show a run's results")
    report.add_argument("run", metavar="RUN")
    report.add_argument("--json", action="store_true", help="print one JSON object")
    report.add_argument("--html", metavar="FILE", help="also write a page with plots")
    report.add_argument("--choose-share", type=float, metavar="SHARE", help="of the log that picks a sweep's settings")
    report.add_argument("--trust-estimates", action="store_true", help="let estimated propensities name a winner")
    report.add_argument("--reward-min", type=float, metavar="X", help="take lower rewards in A/B tests as this")
    report.add_argument("--reward-max", type=float, metavar="X", help="take higher rewards in A/B tests as this")
    return parser


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact(message))


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *arguments: Any, **named: Any) -> None:
        from importlib.metadata import version

        print(f"banditlib {version('banditlib')}")
        parser.exit()
