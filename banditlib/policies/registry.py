"""Finding a policy by name, and reading its traits from its code, so that a user's own has to declare nothing."""

import importlib
import inspect
import pkgutil
from functools import cache

from banditlib import policies
from banditlib.compiled.mentions import mentions
from banditlib.core.errors import BanditError
from banditlib.core.markers import Traits
from banditlib.core.settings import suggestion
from banditlib.policies.base import Layout, Policy, Shape
from banditlib.policies.fixed import FixedPolicy

_COUNTS = {"updates", "evidence"}  # The engine advances these, even for a policy that has no `update`.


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


def traits_of(policy: Policy, shape: Shape, deploys: bool) -> Traits:
    """`deploys` says whether the run has a deployment bucket."""
    layout = policy.layout(shape)
    used = mentions(*_methods(type(policy)))
    return Traits(
        reward_limit=policy.reward_limit(deploys) if _can_learn(type(policy), layout) else 0,
        item_features="features" in used,
        user_features=policy.uses_context and "context" in used,
        users=bool(layout.user),
    )


def _can_learn(kind: type[Policy], layout: Layout) -> bool:
    fields = {*layout.user, *layout.item, *layout.item_sums, *layout.shared, *layout.shared_sums, "features"}
    updates_state = fields & mentions(kind.update)
    scores_by_count = _COUNTS & mentions(kind.score)
    return bool(updates_state or scores_by_count)


def _methods(kind: type[Policy]) -> list[object]:
    """Its kernels and its Python methods. `start_items`, for one, may read the features on a kernel's behalf."""
    names = {name for base in kind.__mro__ if base not in Policy.__mro__ for name in vars(base)}
    methods = [inspect.getattr_static(kind, name) for name in names if not name.startswith("__")]
    return [getattr(method, "__func__", method) for method in methods]
