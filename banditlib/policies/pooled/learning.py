"""Learning from one reward, and what follows a merge or the passing of time."""

from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.compiled.lanes import scratch_like
from banditlib.compiled.vectors import flat, inner, scale
from banditlib.policies.base import Event
from banditlib.policies.pooled import change, common, details, hidden, history, joint, level, offers, users
from banditlib.policies.pooled.penalties import CURVE, MEMORY, REST, learn_penalties, solve_penalties
from banditlib.policies.pooled.rewards import believe, in_units
from banditlib.policies.pooled.visit import describe_visit
from banditlib.policies.recall import Known

ALWAYS_SOLVED, SOLVE_EVERY = 128, 8  # Updates.
_LEAST_PENALTY = 1e-200  # At zero, a new entry's share would be 0/0.


@rare_kernel
def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
    reward = believe(shared, reward)
    prior = flat(scratch_like(item.weights))
    common.item_prior(shared, item, prior)
    is_due = joint.is_due(shared, item)
    if is_due:
        joint.invert(shared, item)
    if is_due or _is_turn(item):  # It was last solved under older priors.
        joint.solve(item, prior)

    slopes = flat(scratch_like(shared.penalty))  # Of r̂ in each ln λ.
    for kind in range(len(slopes)):
        slopes[kind] = 0.0

    # r̂ = what anyone would give + what the offer adds + zᵀδ + m
    u, d = flat(scratch_like(item.weights)), flat(scratch_like(item.detail_gram))
    describe_visit(shared, event.context, u, d)
    rest, curves = details.predict(shared, item, d)
    expected = inner(u, prior) + inner(u, flat(item.weights)) + rest.mean + curves.mean
    offer_doubt = 0.0
    if len(shared.offer):
        of_offer, offer_doubt = offers.weigh(offers.sums_of(shared, user), u, event.offers, slopes)
        expected += of_offer
    taste = users.taste(user, item)
    memory = history.memory_of(user, item, taste, shared.penalty[MEMORY])
    error = reward - (expected + taste + memory.mean)

    # The variance of that error, over σ².
    slopes[REST], slopes[CURVE], slopes[MEMORY] = rest.slope, curves.slope, memory.slope
    gain, pulls = flat(scratch_like(item.weights)), flat(scratch_like(shared.weights))
    item_noise = 1.0 + rest.variance + curves.variance + offer_doubt  # To the item's regression, these are noise.
    variance = item_noise + memory.variance
    variance += users.weigh(shared, user, item, slopes)
    item_doubt = joint.weigh(shared, item, u, gain, slopes)
    variance += item_doubt
    common.find_pulls(shared, item, gain, pulls)
    variance += common.weigh(shared, pulls, slopes)

    steady_prediction = reward - error
    height, predicted = max(reward - shared.floor, 0.0), max(steady_prediction - shared.floor, 0.0)
    change.add_play(shared, item, event.time, prior[0], predicted, height)
    # The priors learn from this error, or they would be bent to explain what has changed with time.
    present_prediction = change.at_present(shared, item, steady_prediction, change.present_share(shared, item))
    present_error = error + (steady_prediction - present_prediction)
    level.follow(shared, item, event.time, predicted, item_doubt, height)
    if change.is_due(item):
        if not settings.merged:  # Shards can only add to stretches, so theirs are closed after each merge.
            change.close_stretch(shared, item)
        change.review(shared, item, prior[0])

    hidden.remember(user, item, 1.0, reward - expected)
    taste_share = shared.penalty[MEMORY] * memory.variance  # ω. m makes up for the rest of a change in taste.
    users.nudge(user, item, taste_share * error / variance)
    joint.learn(item, u, prior, gain, error, 1.0 / item_noise)
    details.learn(shared, item, d, error, variance)
    common.learn(shared, pulls, error, variance)
    if len(shared.offer):
        offers.learn(offers.sums_of(shared, user), u, event.offers, error, variance)
    # A late reward is 0 at first, so the prediction is judged by the part that comes in time.
    late = change.late_share(shared)
    scale(slopes, 1.0 - late)
    learn_penalties(shared, slopes, reward, present_error + late * (present_prediction - shared.floor), variance)
    if _is_turn(item):
        hidden.solve_item(shared, item)
    if _is_turn(shared):
        _solve_shared(settings, shared)


@kernel
def amend(
    settings: Record, shared: Record, user: Record, item: Record, event: Event, earlier: float, reward: float
) -> None:
    """The details are left out. They learn what the other weights leave, and would count a rise again."""
    rise = believe(shared, reward) - in_units(shared, earlier)
    u, d = flat(scratch_like(item.weights)), flat(scratch_like(item.detail_gram))
    describe_visit(shared, event.context, u, d)
    rest, curves = details.predict(shared, item, d)
    gain, pulls = flat(scratch_like(item.weights)), flat(scratch_like(shared.weights))
    item_noise = 1.0 + rest.variance + curves.variance
    joint.amend(item, u, gain, rise / item_noise)
    common.find_pulls(shared, item, gain, pulls)
    common.amend(shared, pulls, rise / item_noise)
    if len(shared.offer):
        offers.amend(offers.sums_of(shared, user), u, event.offers, rise / item_noise)
    if history.find(user, item) != history.NO_ENTRY:
        hidden.remember(user, item, 0.0, rise)
        user.fresh_until = 0.0

    shared.noise_sum += shared.updates / 2.0 * rise * rise  # The mean weight of the events so far.
    shared.size_sum += shared.updates / 2.0 * abs(rise)
    shared.height_sum += rise
    shared.late_sum += abs(rise)
    shared.merged_at = -1.0  # It must be solved again, though it has no new update.
    change.add_late(item, event.time, rise)
    level.add_late(shared, event.time, rise)
    if not settings.merged:
        fold_item(settings, shared, item)


@rare_kernel
def revise(settings: Record, shared: Record, user: Record, known: Known, absence: int) -> int:
    """The user's part of an update, which needs the items of their history."""
    if user.length == len(user.recalled):
        users.settle_one(shared, user, known)
    teaches = hidden.is_due(user)
    if teaches or users.is_behind(user):
        users.find_items(user, known)
        if absence < users.fresh_for(shared):
            users.solve_user(shared, user, known)
        else:  # The result would be stale before it is used, so `recall_user` solves them instead.
            user.fresh_until = 0.0
    if not teaches:
        return 0
    hidden.teach_again(shared, user, known)
    return int(user.length)


@kernel
def _is_turn(record: Record) -> bool:
    """Whether to solve a record afresh. Once it has many updates, one more moves it little."""
    return record.updates <= ALWAYS_SOLVED or int(record.updates) % SOLVE_EVERY == 0


@kernel
def _solve_shared(settings: Record, shared: Record) -> None:
    solve_penalties(settings, shared)
    common.solve_weights(shared)


@kernel
def refresh_shared(settings: Record, shared: Record) -> None:
    """Solve the shared record once for each merge, however many items ask."""
    if shared.merged_at != shared.evidence:
        shared.merged_at = shared.evidence
        _solve_shared(settings, shared)


@kernel
def fold_item(settings: Record, shared: Record, item: Record) -> None:
    refresh_shared(settings, shared)
    if item.updates > 0:
        prior = flat(scratch_like(item.weights))
        common.item_prior(shared, item, prior)
        joint.invert(shared, item)
        joint.solve(item, prior)
        hidden.solve_item(shared, item)
        change.close_stretch(shared, item)
        change.review(shared, item, prior[0])


@kernel
def forget_user(settings: Record, user: Record, keep: float) -> None:
    """`recall_user` then solves them."""
    scale(flat(user.gram), keep)
    scale(flat(user.moment), keep)
    scale(flat(user.offer_gram), keep)
    scale(flat(user.offer_moment), keep)
    scale(flat(user.counts), keep)
    scale(flat(user.residuals), keep)
    user.taught_at *= keep
    # With it, each of the user's terms fades as it does in its item's sums.
    user.taught_penalty = max(user.taught_penalty * keep, _LEAST_PENALTY)
    user.fresh_until = 0.0


@kernel
def forget_item(settings: Record, item: Record, start: Record, keep: float) -> None:
    scale(flat(item.gram), keep)
    scale(flat(item.moment), keep)
    scale(flat(item.detail_gram), keep)
    scale(flat(item.detail_moment), keep)
    scale(flat(item.taste_gram), keep)
    scale(flat(item.taste_moment), keep)


@kernel
def forget_shared(settings: Record, shared: Record, keep: float) -> None:
    # σ² and the penalties are the prior that the rest fades to, and already favour late events.
    scale(flat(shared.gram), keep)
    scale(flat(shared.moment), keep)
    scale(flat(shared.offer_gram), keep)
    scale(flat(shared.offer_moment), keep)
