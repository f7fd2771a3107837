"""Finding a policy by name."""

import importlib
import pkgutil
from functools import cache

from banditlib import policies
from banditlib.core.errors import BanditError
from banditlib.core.settings import suggestion
from banditlib.policies.base import Policy
from banditlib.policies.fixed import FixedPolicy

DEFAULT_POLICY = "hlinucb-pooled"


@cache
def built_in_policies() -> dict[str, type[Policy]]:
    """Every policy in this package that finds its own choices, so that adding one takes no other edit."""
    found = {}
    for entry in pkgutil.iter_modules(policies.__path__, f"{policies.__name__}."):
        module = importlib.import_module(entry.name)
        for value in vars(module).values():
            if _is_policy(value) and "name" in vars(value) and value is not FixedPolicy:
                found[value.name] = value
    return dict(sorted(found.items()))


def find_policy(name: str) -> type[Policy]:
    """A built-in policy, or a user's own given as `module:Class`."""
    if name == FixedPolicy.name:
        return FixedPolicy
    if ":" not in name:
        if name not in built_in_policies():
            raise BanditError(f"unknown policy '{name}'; {suggestion(name, [*built_in_policies(), FixedPolicy.name])}")
        return built_in_policies()[name]
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise BanditError(f"cannot load the policy '{name}': {error}") from None
    if not (_is_policy(found) and hasattr(found, "name")):
        raise BanditError(f"'{name}' is not a subclass of banditlib.policies.Policy with a name")
    return found


def _is_policy(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Policy)
