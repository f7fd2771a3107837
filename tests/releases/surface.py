"""The public interface as plain data: names, arguments, flags, and settings with their defaults."""

import contextlib
import inspect
import io
import re

import banditlib
import banditlib.policies
from banditlib.cli import main
from banditlib.config import Config
from banditlib.policies.registry import built_in_policies
from banditlib.reporting import plots, text
from banditlib.reporting.run import Run
from banditlib.serving.model import Decision, Model

COMMANDS = ("generate", "ingest", "replay", "learn", "experiment", "report")


def public_surface():
    return {"arguments": _arguments(), "flags": {name: _flags(name) for name in COMMANDS}, "settings": _settings()}


def _arguments():
    """For each public name: its parameters as [name, kind, default], or none if it cannot be called."""
    named = {name: getattr(banditlib, name) for name in banditlib.__all__}
    named |= {f"policies.{name}": getattr(banditlib.policies, name) for name in banditlib.policies.__all__}
    for module in (plots, text):  # The notebooks use these.
        own = {name: value for name, value in vars(module).items() if inspect.getmodule(value) is module}
        named |= {f"{module.__name__}.{name}": value for name, value in own.items() if not name.startswith("_")}
    for owner in (Run, Model, Decision, banditlib.policies.Policy):
        members = [name for name in _members(owner) if not name.startswith(("_", "model_"))]
        named |= {f"{owner.__name__}.{name}": getattr(owner, name) for name in members}
    return {name: _parameters(value) for name, value in named.items()}


def _members(owner):
    return [name for base in owner.__mro__ if base.__module__.startswith("banditlib") for name in vars(base)]


def _parameters(value):
    if not callable(value) or value is banditlib.BanditError:
        return []
    parameters = inspect.signature(value).parameters.values()
    return [[one.name, one.kind.name, None if one.default is one.empty else repr(one.default)] for one in parameters]


def _flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"--[a-z-]+", shown.getvalue())))


def _settings():
    live = {"impressions": {"folder": "in"}}
    sections = {"": Config(), "live.": Config.parse({"live": live}).live}
    sections |= {f"policies.{name}.": policy() for name, policy in built_in_policies().items()}
    defaults = {}
    for prefix, section in sections.items():
        defaults |= _flattened(prefix, section.model_dump(mode="json"))
    return defaults


def _flattened(prefix, values):
    flat = {}
    for key, value in values.items():
        flat |= _flattened(f"{prefix}{key}.", value) if value and isinstance(value, dict) else {prefix + key: value}
    return flat
