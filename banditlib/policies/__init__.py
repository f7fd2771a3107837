"""The policies, one to a file, and what a policy of your own needs."""

from banditlib.compiled.draws import normal, normals, uniform
from banditlib.compiled.jit import kernel
from banditlib.policies.base import Layout, Policy, Shape

__all__ = ["Layout", "Policy", "Shape", "kernel", "normal", "normals", "uniform"]
