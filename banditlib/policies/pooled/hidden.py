"""An item's hidden features after its bias: a ridge regression of users' residuals on their hidden weights θ.

Weights that were fitted to a reward would explain it by themselves. So a user's entries are divided into folds, and
each teaches its item with the weights that the user's *other* folds give. The user keeps those weights, in `taught`.
When the history has grown, each old term is taken out of its item's sums, and a better one is put in.
"""

import math
from typing import Any

from banditlib.compiled import tiles
from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.compiled.lanes import scratch_like, stretch
from banditlib.compiled.vectors import copy_into, flat, tail
from banditlib.policies.pooled import history, users
from banditlib.policies.pooled.penalties import MEMORY, TASTE
from banditlib.policies.recall import Known

ADD, TAKE_OUT = 1.0, -1.0
GROWTH, LONGEST_WAIT = 1.25, 24.0  # A user teaches again once their updates have grown by this factor, or by so many.


@kernel
def _taught(user: Record, fold: int) -> Any:
    side = len(user.moment)
    return stretch(flat(user.taught), fold * side, side)


@rare_kernel
def _add_term(user: Record, entry: int, item: Record, sign: float) -> None:
    """G += w·n·θθᵀ and b += w·(y − n·plain taste)·θ"""
    weights = _taught(user, history.fold_of(user, entry))
    theta = flat(scratch_like(item.taste_moment))
    copy_into(theta, stretch(weights, len(item.summary) + 1, len(item.hidden) - 1))
    weight = sign * history.share_of(user, entry, user.taught_penalty)
    target = user.residuals[entry] - user.counts[entry] * users.plain_taste(item, weights)
    tiles.add_outer(flat(item.taste_gram), theta, weight * user.counts[entry])
    for i in range(len(theta)):
        item.taste_moment[i] += weight * target * theta[i]


@kernel
def remember(user: Record, item: Record, count: float, residual: float) -> None:
    """Add a residual to the user's history, and so to the item's sums."""
    entry = history.find(user, item)
    if entry == history.NO_ENTRY:
        entry = history.append(user, item)
    _add_term(user, entry, item, TAKE_OUT)
    user.counts[entry] += count
    user.residuals[entry] += residual
    _add_term(user, entry, item, ADD)


@kernel
def is_due(user: Record) -> bool:
    taught_at = max(user.taught_at, 1.0)  # One reward has no others to be explained by.
    return user.evidence >= min(GROWTH * taught_at, taught_at + LONGEST_WAIT)


@rare_kernel
def teach_again(shared: Record, user: Record, known: Known) -> None:
    _add_terms(user, known, TAKE_OUT)
    for fold in range(history.FOLDS):
        _solve_without(shared, user, known, fold)
    user.taught_at = user.evidence
    user.taught_penalty = shared.penalty[MEMORY]
    _add_terms(user, known, ADD)


@kernel
def _solve_without(shared: Record, user: Record, known: Known, fold: int) -> None:
    gram = flat(scratch_like(user.gram))
    moment, penalty = flat(scratch_like(user.moment)), flat(scratch_like(user.moment))
    users.add_up(shared, user, known, fold, gram, moment, penalty)
    taught = _taught(user, fold)
    tiles.factorise(gram, penalty)
    tiles.solve(gram, penalty, moment, taught)

    # The plain taste is solved as if θ were zero. So features explain all that they can, and v does not copy them.
    plain, first_hidden = flat(scratch_like(user.moment)), len(user.shared_weights) + 1
    for i in range(first_hidden, len(penalty)):
        penalty[i] = 0.0  # It holds the factor's scales by now.
    tiles.solve(gram, penalty, moment, plain)
    for i in range(first_hidden):
        taught[i] = plain[i]


@kernel
def _add_terms(user: Record, known: Known, sign: float) -> None:
    for entry in range(int(user.length)):
        _add_term(user, entry, known.items[known.found[entry]], sign)


@rare_kernel
def solve_item(shared: Record, item: Record) -> None:
    """v = (G + λI)⁻¹(b + λ·start). Without a start of seeded noise, v and θ would hold each other at zero."""
    penalty, total = flat(scratch_like(item.taste_moment)), flat(scratch_like(item.taste_moment))
    prior_spread = math.sqrt(shared.noise / shared.penalty[TASTE])
    for i in range(len(penalty)):
        penalty[i] = shared.penalty[TASTE]
        total[i] = item.taste_moment[i] + penalty[i] * prior_spread * item.start[i]
    gram, solved = flat(scratch_like(item.taste_gram)), flat(scratch_like(item.taste_moment))
    copy_into(gram, flat(item.taste_gram))
    tiles.factorise(gram, penalty)
    tiles.solve(gram, penalty, total, solved)
    copy_into(tail(flat(item.hidden), 1), stretch(solved, 0, len(item.hidden) - 1))
