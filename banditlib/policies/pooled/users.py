"""A user's own weights δ, on z = (x, v): solving them from the history, and what they add to a prediction."""

from typing import Any

from banditlib.compiled import tiles
from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.compiled.lanes import LANES, scratch_like, stretch
from banditlib.compiled.vectors import add_rows, copy_into, flat, inner, load, tail
from banditlib.policies.pooled import history
from banditlib.policies.pooled.penalties import MEMORY
from banditlib.policies.recall import GONE, Known, find_row

_NO_FOLD = -1
# Solving is most of the work of an update. So δ may lack a share of the evidence, the user's own or everyone's.
_LAG = 1 / 16
SHORTEST_WAIT, _LONGEST_WAIT = 1_000.0, 100_000.0  # Updates, of all users together.
_LONGEST_TURN = 8  # Updates of one user.


@kernel
def plain_taste(item: Record, weights: Any) -> float:
    """The part of zᵀδ for the item's features and its bias."""
    return inner(flat(item.summary), weights) + item.hidden[0] * weights[len(item.summary)]


@kernel
def taste(user: Record, item: Record) -> float:
    """zᵀδ"""
    weights = flat(user.deviation)
    return inner(flat(item.summary), weights) + inner(flat(item.hidden), tail(weights, len(item.summary)))


@kernel
def join_features(item: Record, z: Any) -> None:
    """z = (x, v)"""
    observed = len(item.summary)
    for i in range(observed):
        z[i] = item.summary[i]
    for i in range(len(item.hidden)):
        z[observed + i] = item.hidden[i]
    for i in range(observed + len(item.hidden), len(z)):
        z[i] = 0.0


@kernel
def fresh_for(shared: Record) -> float:
    """For how many updates of all users δ may ignore what the items learn."""
    return min(max(_LAG * shared.evidence, SHORTEST_WAIT), _LONGEST_WAIT)


@kernel
def is_behind(user: Record) -> bool:
    """Whether their own updates now call for solving them again."""
    turn = min(max(int(_LAG * user.evidence), 1), _LONGEST_TURN)
    return int(user.updates) % turn == 0


@kernel
def recall_user(settings: Record, shared: Record, user: Record, known: Known) -> None:
    """Solve a visitor again if the items may have changed since they were last solved."""
    has_news = user.generation < shared.generation or user.feature_changes < shared.feature_changes
    if user.updates > 0.0 and (has_news or shared.updates >= user.fresh_until):
        find_items(user, known)
        _follow_features(user, known)
        solve_user(shared, user, known)
    user.generation = shared.generation
    user.feature_changes = shared.feature_changes


@rare_kernel
def find_items(user: Record, known: Known) -> None:
    """Set `known.found` to the row of each entry. The entries of retired items are dropped."""
    entry = 0
    while entry < user.length:
        known.found[entry] = find_row(known, user, user.recalled[entry])
        if known.found[entry] == GONE:
            history.remove(user, entry)
        else:
            entry += 1


@kernel
def _follow_features(user: Record, known: Known) -> None:
    """Restate residuals for an item's latest change of features. Or else m would cancel what the user makes of it."""
    for entry in range(int(user.length)):
        item = known.items[known.found[entry]]
        if item.feature_change > user.feature_changes:
            user.residuals[entry] += user.counts[entry] * inner(flat(item.summary_shift), flat(user.deviation))


@rare_kernel
def solve_user(shared: Record, user: Record, known: Known) -> None:
    """δ = (G + Λ)⁻¹b"""
    gram, block = flat(scratch_like(user.gram)), flat(scratch_like(user.taught))
    moment, penalty = flat(scratch_like(user.moment)), flat(scratch_like(user.moment))
    add_up(shared, user, known, _NO_FOLD, gram, moment, penalty)
    tiles.factorise(gram, penalty)
    tiles.solve(gram, penalty, moment, flat(user.deviation))
    tiles.inverse_diagonal(gram, penalty, block, flat(user.doubt))
    copy_into(flat(user.shared_weights), stretch(flat(shared.weights), 0, len(user.shared_weights)))
    user.fresh_until = shared.updates + fresh_for(shared)


@rare_kernel
def add_up(shared: Record, user: Record, known: Known, left_out: int, gram: Any, moment: Any, penalty: Any) -> None:
    """G = Σ w·n·zzᵀ and b = Σ w·y·z, over the settled entries, and those of the history that are outside one fold."""
    copy_into(gram, flat(user.gram))
    copy_into(moment, flat(user.moment))
    side, entry = len(user.moment), 0
    block = flat(scratch_like(user.taught))  # It has room for four z.
    weights, targets = flat(scratch_like(user.moment)), flat(scratch_like(user.moment))
    while entry < user.length:  # Four entries at a time.
        for slot in range(LANES):
            while entry < user.length and left_out != _NO_FOLD and history.fold_of(user, entry) == left_out:
                entry += 1
            z = stretch(block, slot * side, side)
            if entry < user.length:
                join_features(known.items[known.found[entry]], z)
                weights[slot], targets[slot] = _term(shared, user, entry)
            else:
                weights[slot] = targets[slot] = 0.0
                copy_into(z, moment)  # Any finite numbers.
            entry += 1
        add_rows(moment, block, stretch(targets, 0, LANES))
        tiles.add_outers(gram, block, load(weights, 0))
    for i in range(len(penalty)):
        penalty[i] = shared.penalty[int(shared.user_kinds[i])]


@kernel
def _term(shared: Record, user: Record, entry: int) -> tuple[float, float]:
    """The factors of an entry's zzᵀ in G, and of its z in b."""
    weight = history.share_of(user, entry, shared.penalty[MEMORY])
    return weight * user.counts[entry], weight * user.residuals[entry]


@kernel
def settle_one(shared: Record, user: Record, known: Known) -> None:
    """Make room in the history. The entry stays in the user's sums and in the item's, but is never revised again."""
    entry = history.least_telling(user)
    row = find_row(known, user, user.recalled[entry])
    if row != GONE:
        z = flat(scratch_like(user.moment))
        join_features(known.items[row], z)
        weight, target = _term(shared, user, entry)
        tiles.add_outer(flat(user.gram), z, weight)
        for i in range(len(z)):
            user.moment[i] += target * z[i]
    history.remove(user, entry)


@kernel
def nudge(user: Record, item: Record, step: float) -> None:
    """Until they are next solved, δ follows each error as in a Kalman filter without covariances."""
    z = flat(scratch_like(user.moment))
    join_features(item, z)
    for i in range(len(z)):
        user.deviation[i] += step * user.doubt[i] * z[i]


@kernel
def weigh(shared: Record, user: Record, item: Record, slopes: Any) -> float:
    """Add the prediction's `slopes` in each ln λ, and return its variance over σ². Covariances are left out."""
    z = flat(scratch_like(user.moment))
    join_features(item, z)
    variance = 0.0
    for i in range(len(z)):
        kind = int(shared.user_kinds[i])
        doubt = user.doubt[i] if user.updates > 1.0 else 1.0 / shared.penalty[kind]
        variance += doubt * z[i] * z[i]
        slopes[kind] -= shared.penalty[kind] * doubt * z[i] * user.deviation[i]
    return variance
