"""A user's history: for each of some items, how often they were shown it, and the sum of their residuals on it.

A residual is the reward less what anyone would have been expected to give. The entries are in order of arrival.
"""

from banditlib.compiled.draws import mix
from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.policies.pooled.separate import Belief

NO_ENTRY = -1
FOLDS = 4


@kernel
def find(user: Record, item: Record) -> int:
    found = NO_ENTRY
    for entry in range(len(user.recalled)):  # At most one matches, and a sum compiles to vector instructions.
        found += (entry + 1) * (user.recalled[entry] == item.key)
    return found


@kernel
def memory_of(user: Record, item: Record, taste: float, penalty: float) -> Belief:
    """The user's weight for this one item, beyond their `taste` for it: m = (Σy − n·taste) / (n + λ)"""
    entry = find(user, item)
    if entry == NO_ENTRY:
        return Belief(0.0, 1.0 / penalty, 0.0)
    doubt = 1.0 / (user.counts[entry] + penalty)
    mean = (user.residuals[entry] - user.counts[entry] * taste) * doubt
    return Belief(mean, doubt, -penalty * mean * doubt)


@kernel
def share_of(user: Record, entry: int, penalty: float) -> float:
    """What each of an entry's n rewards counts for, λ / (n + λ). The rest of it goes to m."""
    return penalty / (user.counts[entry] + penalty)


@kernel
def fold_of(user: Record, entry: int) -> int:
    """Each user divides the items in another way."""
    return mix(int(user.fold_salt), int(user.recalled[entry])) % FOLDS


@kernel
def append(user: Record, item: Record) -> int:
    entry = int(user.length)
    user.recalled[entry] = item.key
    user.length += 1.0
    return entry


@rare_kernel
def remove(user: Record, entry: int) -> None:
    last = int(user.length) - 1
    for place in range(entry, last):
        user.recalled[place] = user.recalled[place + 1]
        user.counts[place] = user.counts[place + 1]
        user.residuals[place] = user.residuals[place + 1]
    user.recalled[last] = 0.0
    user.counts[last] = 0.0
    user.residuals[last] = 0.0
    user.length = last


@kernel
def least_telling(user: Record) -> int:
    """The entry with the smallest residuals, of the older half. So a few clicks outlast many misses."""
    found = 0
    for entry in range(1, int(user.length) // 2):
        if abs(user.residuals[entry]) < abs(user.residuals[found]):
            found = entry
    return found
