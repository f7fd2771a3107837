"""The command that teaches one of a run's policies the whole log, for the report and `load_model` to name."""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from banditlib.core.settings import REMOVED_SETTINGS

RECIPES = "recipes"  # The key, among the `settings` of `progress`, of what each policy's configuration gave.
SHAPING_SETTINGS = ("window", "shards", "item_updates", "minimise")  # Of a run: those that its model depends on.

_PLAIN_NAME = re.compile(r"\w[\w-]*")


def learns_from_everything(settings: Mapping[str, Any]) -> bool:
    return bool(settings["learn_from"] == "all" and settings["learning_share"] == 1)


def training_options(settings: Mapping[str, Any], label: str) -> list[str]:
    """The options of `banditlib replay`, given a run's stored settings."""
    stored = settings["policies"][label]
    recipe = settings[RECIPES][label] if RECIPES in settings else _spelt_out(settings, stored)
    name = stored["group"] if _PLAIN_NAME.fullmatch(stored["group"]) else "chosen"
    own = ({"type": stored["type"]} if stored["type"] != name else {}) | recipe["policy"]
    own |= {key: stored[key] for key in ("seed", "half_life_hours") if stored.get(key)}
    own = {key: value for key, value in own.items() if key not in REMOVED_SETTINGS.get(stored["type"], ())}

    values = {"learn_from": "all"} | recipe["run"] | {f"policies.{name}.{key}": value for key, value in own.items()}
    options = ["--policy", name]
    for key, value in values.items():
        options += ["--set", f"{key}={_as_toml(value)}"]
    return options


def training_command(options: Sequence[str], log: str, run: str) -> str:
    return shlex.join(["banditlib", "replay", log, "--out", model_folder(run), *options])


def model_folder(run: str) -> str:
    return f"{run}-model"


def _spelt_out(settings: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run without recipes does not say which of its settings are defaults."""
    others = ("type", "group", "swept", "seed", "half_life_hours")
    own = {key: value for key, value in stored.items() if key not in others and value is not None}
    return {"run": {key: settings[key] for key in SHAPING_SETTINGS if key in settings}, "policy": own}


def _as_toml(value: Any) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"(?!(true|false|inf|nan)$)[a-zA-Z][\w.:-]*", value)
    return str(value) if is_word else json.dumps(value, ensure_ascii=False)


def digests(shared: Mapping[str, bytes]) -> dict[str, str]:
    """Of shared records, by label. They tell whether a run is still the one that another started from."""
    return {label: hashlib.sha256(record).hexdigest()[:16] for label, record in shared.items()}
