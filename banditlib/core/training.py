"""The command that teaches one of a run's policies the whole log, for the report and `load_model` to name."""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from banditlib.core.settings import REMOVED_SETTINGS

SHAPING_SETTINGS = ("window", "shards", "item_updates", "minimise")  # Of a run: those that its model depends on.

_PLAIN_NAME = re.compile(r"\w[\w-]*")


@dataclass(frozen=True)
class Recipe:
    """The settings that were given, and that a policy's model depends on."""

    run: dict[str, Any]
    policy: dict[str, Any]


def learns_from_everything(settings: Mapping[str, Any]) -> bool:
    return bool(settings["learn_from"] == "all" and settings["learning_share"] == 1)


def training_options(stored: Mapping[str, Any], recipe: Recipe) -> list[str]:
    """The options of `banditlib replay`, given a policy's stored settings."""
    name = stored["group"] if _PLAIN_NAME.fullmatch(stored["group"]) else "chosen"
    own = ({"type": stored["type"]} if stored["type"] != name else {}) | recipe.policy
    own |= {key: stored[key] for key in ("seed", "half_life_hours") if stored.get(key)}
    own = {key: value for key, value in own.items() if key not in REMOVED_SETTINGS.get(stored["type"], ())}

    values = {"learn_from": "all"} | recipe.run | {f"policies.{name}.{key}": value for key, value in own.items()}
    options = ["--policy", name]
    for key, value in values.items():
        options += ["--set", f"{key}={_as_toml(value)}"]
    return options


def training_command(options: Sequence[str], log: str, run: str) -> str:
    return shlex.join(["banditlib", "replay", log, "--out", model_folder(run), *options])


def model_folder(run: str) -> str:
    return f"{run}-model"


def _as_toml(value: Any) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"(?!(true|false|inf|nan)$)[a-zA-Z][\w.:-]*", value)
    return str(value) if is_word else json.dumps(value, ensure_ascii=False)


def digests(shared: Mapping[str, bytes]) -> dict[str, str]:
    """Of shared records, by label. They tell whether a run is still the one that another started from."""
    return {label: hashlib.sha256(record).hexdigest()[:16] for label, record in shared.items()}
