"""The equations of docs/reference/pooled.md in plain NumPy, with every inverse taken afresh.

Only the calibration and the seeded draws come from the run that it is compared with.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from banditlib.compiled.draws import mix
from banditlib.policies.pooled import penalties as kinds
from tests.policies.change_reference import Change


def limited(vector):
    return vector / max(1.0, np.linalg.norm(vector) / 8)


def hats(value, knots):
    """How a value is shared between the two knots around it."""
    shares = np.zeros(len(knots))
    lower = max(np.searchsorted(knots, value, side="right") - 1, 0)
    if lower == len(knots) - 1 or value <= knots[lower]:
        shares[lower] = 1.0
    else:
        shares[lower + 1] = (value - knots[lower]) / (knots[lower + 1] - knots[lower])
        shares[lower] = 1.0 - shares[lower + 1]
    return shares


def describe_visit(fitted, sizes, context):
    """The components, the landmarks' features, the rest and the curves."""
    centred = context[: sizes.context] - fitted["context_mean"]
    along = fitted["context_axes"] @ centred
    rest = limited(fitted["rest_scale"] * (centred - along @ fitted["context_axes"]))[: sizes.context_rest]
    components = limited(along * fitted["context_scales"])
    distances = ((fitted["landmarks"].T / -2 - components) ** 2).sum(axis=1)
    landmarks = (1 + distances / 16) ** -16 @ fitted["whitening"]
    count = int(fitted["curve_count"])
    columns = fitted["curve_columns"][:count].astype(int)
    curves = [hats(context[column], fitted["knots"][n]) - fitted["knot_means"][n] for n, column in enumerate(columns)]
    return components, landmarks, rest, np.ravel(curves) / np.sqrt(max(count, 1))


class Joint:
    """A ridge regression with a prior mean."""

    def __init__(self, weight_kinds):
        self.kinds, size = np.array(weight_kinds), len(weight_kinds)
        self.gram, self.moment, self.deviation = np.zeros((size, size)), np.zeros(size), np.zeros(size)
        self.inverse, self.held = np.zeros((size, size)), None
        self.updates = self.held_at = 0

    def follow(self, penalty):
        """Take the current penalties if they are due, and say whether they were."""
        wanted = penalty[self.kinds]
        due = self.held is None or self.updates >= self.held_at + 512
        if not due and self.updates >= 1.5 * self.held_at:
            due = np.abs(np.log(wanted / self.held)).max() > np.log(1.25)
        if due:
            self.held, self.held_at = wanted, self.updates
            self.inverse = np.linalg.inv(self.gram + np.diag(wanted))
        return due

    def solve(self, prior):
        self.deviation = self.inverse @ (self.moment + self.held * prior) - prior

    def learn(self, features, prior, error, weight):
        self.moment += weight * features * (error + features @ (prior + self.deviation))
        self.gram += weight * np.outer(features, features)
        self.inverse = np.linalg.inv(self.gram + np.diag(self.held))
        self.deviation = self.deviation + weight * error * self.inverse @ features


class Separate:
    """Weights that each have sums of their own."""

    def __init__(self):
        self.gram = self.moment = 0.0

    def predict(self, features, penalty):
        """The mean, its variance over σ², and its slope in ln λ."""
        doubt = 1 / (self.gram + penalty)
        effects = features * self.moment * doubt
        return np.array([np.sum(effects), np.sum(features**2 * doubt), -np.sum(penalty * effects * doubt)])

    def learn(self, features, penalty, error, variance):
        doubt = 1 / (self.gram + penalty)
        weighted = features / np.maximum(variance - features**2 * doubt, 1)
        self.moment = self.moment + weighted * (error + features * self.moment * doubt)
        self.gram = self.gram + weighted * features


def is_turn(updates):
    return updates <= 128 or updates % 8 == 0


@dataclass
class Entry:
    item: int
    fold: int
    count: float = 0.0
    residual: float = 0.0


class User:
    def __init__(self, size):
        self.history, self.updates, self.fresh_until = [], 0, 0
        self.gram, self.moment = np.zeros((size, size)), np.zeros(size)
        self.deviation, self.doubt = np.zeros(size), None
        self.offers = Separate()
        self.taught, self.taught_at, self.taught_penalty = np.zeros((4, size)), 1, 1.0

    def entry(self, item):
        return next((entry for entry in self.history if entry.item == item), None)


class Reference:
    def __init__(self, policy, sizes, fitted, item_records, salts):
        self.policy, self.sizes, self.fitted, self.salts = policy, sizes, fitted, salts
        centred = item_records["features"] - fitted["item_mean"]
        self.x = np.array([[1, *limited(fitted["item_axes"] @ item)] for item in centred])
        self.item_rest = np.array([limited(fitted["item_scale"] * item)[: sizes.item_rest] for item in centred])
        tastes, observed, components = sizes.hidden - 1, sizes.item_components, sizes.context_components
        self.keys, self.starts = item_records["key"], item_records["start"][:, :tastes]

        of_user = [kinds.USER_BIAS] + [kinds.USER_OBSERVED] * observed + [kinds.TRAIT] + [kinds.USER_HIDDEN] * tastes
        of_item = [kinds.BIAS] + [kinds.LINEAR] * components + [kinds.LANDMARK] * sizes.landmarks
        of_shared = [kinds.PLAIN] + [kinds.SHARED_ITEM] * observed
        of_shared += ([kinds.SHARED_CONTEXT] + [kinds.SHARED_PAIR] * observed) * components
        self.user_kinds = np.array(of_user)
        self.shared_kinds = np.array(of_shared + [kinds.SHARED_REST] * sizes.item_rest)
        self.users, self.items = defaultdict(lambda: User(len(of_user))), defaultdict(lambda: Joint(of_item))
        self.rests, self.curves = defaultdict(Separate), defaultdict(Separate)
        self.shared, self.held_variance = Separate(), defaultdict(float)
        self.v, self.v_moment = np.zeros((2, len(self.x), tastes))
        self.v_gram = np.zeros((len(self.x), tastes, tastes))

        user, shared, context = policy.user_spread, policy.shared_spread, policy.context_spread
        spreads = [1, 1, 1, 1, user / 2, user, policy.memory_spread, shared, shared, shared / 2, shared / 2]
        spreads += [context, context, context, context / 3, policy.bias_spread]
        self.spreads = np.array([*spreads, shared, shared / 2, user / 2])
        self.offers, self.offer_pairs = Separate(), Separate()
        self.squares, self.rewards, self.penalty_sums = [], [], np.zeros((2, len(self.spreads)))
        self.change = Change(fitted["floor"], len(self.x))
        self.solve_shared()

    def solve_shared(self):
        policy, times = self.policy, np.arange(1, len(self.rewards) + 1)
        self.noise, size = ((1 + times @ np.abs(values)) / (1 + times.sum()) for values in (self.squares, self.rewards))
        stiffness = policy.stiffness * self.noise * max(len(times), 1)
        guess = np.log(self.noise / (self.spreads * size) ** 2)
        guess[kinds.USER_HIDDEN] = of_traits = np.log(self.noise / policy.trait_spread**2)
        logarithms = (self.penalty_sums[1] + stiffness * guess) / (self.penalty_sums[0] + stiffness)
        logarithms[kinds.USER_HIDDEN] = max(logarithms[kinds.USER_HIDDEN], of_traits)
        of_tastes = 2 * np.log(policy.trait_spread / policy.taste_spread)
        logarithms[[kinds.PLAIN, kinds.TRAIT, kinds.TASTE]] = 0.0, of_traits, of_tastes
        self.penalty = np.exp(logarithms.clip(-5, 14))
        self.weights = self.shared.moment / (self.shared.gram + self.penalty[self.shared_kinds])
        matrix, self.rest_weights = np.split(self.weights, [len(self.weights) - self.sizes.item_rest])
        self.matrix = matrix.reshape(-1, self.sizes.summary)

    def context_variance(self):
        sizes = self.sizes
        has_part = np.array([sizes.context_components, sizes.landmarks]) > 0
        return np.sum(has_part / self.penalty[[kinds.LINEAR, kinds.LANDMARK]])

    def z(self, item):
        return np.concatenate([self.x[item], self.items[item].deviation[:1], self.v[item]])

    def sums_with(self, user, entries):
        """The user's settled gram and moment, with those of some entries."""
        gram, moment = user.gram, user.moment
        for entry in entries:
            z, share = self.z(entry.item), 1 / (1 + entry.count / self.penalty[kinds.MEMORY])
            gram = gram + share * entry.count * np.outer(z, z)
            moment = moment + share * entry.residual * z
        return gram, moment

    def weights_from(self, user, entries, count=None):
        """With a `count`, as if z had only so many numbers."""
        gram, moment = self.sums_with(user, entries)
        inverse = np.linalg.inv((gram + np.diag(self.penalty[self.user_kinds]))[:count, :count])
        return inverse @ moment[:count], np.diag(inverse)

    def solve_user(self, user):
        user.deviation, user.doubt = self.weights_from(user, user.history)
        user.fresh_until = len(self.rewards) + np.clip(len(self.rewards) / 16, 1_000, 100_000)

    def arrive(self, user):
        if self.users[user].updates and len(self.rewards) >= self.users[user].fresh_until:
            self.solve_user(self.users[user])

    def add_terms(self, user, entries, sign):
        for entry in entries:
            plain, theta = np.split(user.taught[entry.fold], [self.sizes.summary + 1])
            share = sign / (1 + entry.count / user.taught_penalty)
            target = entry.residual - entry.count * plain @ self.z(entry.item)[: len(plain)]
            self.v_gram[entry.item] += share * entry.count * np.outer(theta, theta)
            self.v_moment[entry.item] += share * target * theta

    def offer_parts(self, user, u, offer):
        """By kind, the weights on a candidate's own features, and what they weigh."""
        offer = np.clip(offer, -8, 8)
        return {
            kinds.OFFER: (self.offers, offer),
            kinds.OFFER_PAIR: (self.offer_pairs, np.outer(u[1 : self.sizes.offer_rows], offer)),
            kinds.OFFER_USER: (self.users[user].offers, offer),
        }

    def predict(self, user, item, context, offer):
        """What anyone would give, the user's taste, u, and what the separate weights add."""
        components, landmarks, rest, curves = describe_visit(self.fitted, self.sizes, context)
        u = np.concatenate([[1], components, landmarks])
        taste, entry = self.users[user].deviation @ self.z(item), self.users[user].entry(item)
        memory = Separate()
        if entry:
            memory.gram, memory.moment = entry.count, entry.residual - entry.count * taste
        beliefs = {
            kinds.REST: self.rests[item].predict(rest, self.penalty[kinds.REST]),
            kinds.CURVE: self.curves[item].predict(curves, self.penalty[kinds.CURVE]),
            kinds.MEMORY: memory.predict(1.0, self.penalty[kinds.MEMORY]),
        }
        for kind, (weights, features) in self.offer_parts(user, u, offer).items():
            beliefs[kind] = weights.predict(features, self.penalty[kind])
        expected = u[: len(self.matrix)] @ self.matrix @ self.x[item] + self.rest_weights @ self.item_rest[item]
        expected += u @ self.items[item].deviation + sum(beliefs[kind][0] for kind in beliefs if kind != kinds.MEMORY)
        return expected, taste + beliefs[kinds.MEMORY][0], u, beliefs

    def score(self, user, item, context, offer=()):
        expected, personal, u, beliefs = self.predict(user, item, context, offer)
        plays = self.items[item].updates
        variance = u @ self.items[item].inverse @ u
        variance += sum(beliefs[kind][1] for kind in (kinds.REST, kinds.CURVE, kinds.OFFER, kinds.OFFER_PAIR))
        variance += 1 / (plays + 10) + max(self.context_variance() - self.held_variance[item], 0) / (1 + plays / 100)
        bonus = self.policy.alpha * np.sqrt(
            self.noise * min(self.change.share(item), 1) ** 2 * variance + self.change.items[item].doubt
        )
        return self.fitted["zero"] + self.fitted["unit"] * (self.change.at_present(item, expected + personal) + bonus)

    def update(self, user, item, context, reward, offer=()):
        """No reward may be so large that it is clipped."""
        of_user, of_item, x = self.users[user], self.items[item], self.x[item]
        reward = (reward - self.fitted["zero"]) / self.fitted["unit"]
        of_user.updates += 1
        of_item.updates += 1
        prior = np.zeros(len(of_item.moment))
        prior[: len(self.matrix)] = self.matrix @ x
        prior[0] += self.rest_weights @ self.item_rest[item]
        if of_item.follow(self.penalty):
            self.held_variance[item] = self.context_variance()
        if of_item.held_at == of_item.updates or is_turn(of_item.updates):
            of_item.solve(prior)

        expected, personal, u, beliefs = self.predict(user, item, context, offer)
        error, z, item_gain = reward - expected - personal, self.z(item), of_item.inverse @ u
        user_penalty, shared_penalty = self.penalty[self.user_kinds], self.penalty[self.shared_kinds]
        user_gain = z / user_penalty if of_user.doubt is None else z * of_user.doubt
        lean = (of_item.held * item_gain)[: len(self.matrix)]
        pulls = np.concatenate([np.outer(lean, x).ravel(), lean[0] * self.item_rest[item]])
        shared_gain = pulls / (self.shared.gram + shared_penalty)
        variance = 1 + z @ user_gain + u @ item_gain + pulls @ shared_gain + sum(one[1] for one in beliefs.values())

        slopes = np.zeros(len(self.penalty))
        slopes[list(beliefs)] = [belief[2] for belief in beliefs.values()]
        np.add.at(slopes, self.user_kinds, -user_penalty * user_gain * of_user.deviation)
        np.add.at(slopes, of_item.kinds, -of_item.held * item_gain * of_item.deviation)
        np.add.at(slopes, self.shared_kinds, -shared_penalty * shared_gain * self.weights)

        present_error = reward - self.change.at_present(item, expected + personal)
        doubt = self.noise * u @ item_gain
        self.change.learn(item, reward, expected + personal, prior[0], self.penalty[kinds.BIAS], doubt, self.noise)
        self.remember(user, item, reward - expected)
        share = self.penalty[kinds.MEMORY] * beliefs[kinds.MEMORY][1]
        of_user.deviation = of_user.deviation + share * user_gain * error / variance
        of_item.learn(u, prior, error, 1 / (1 + sum(beliefs[kind][1] for kind in beliefs if kind != kinds.MEMORY)))
        _, _, rest, curves = describe_visit(self.fitted, self.sizes, context)
        self.rests[item].learn(rest, self.penalty[kinds.REST], error, variance)
        self.curves[item].learn(curves, self.penalty[kinds.CURVE], error, variance)
        for kind, (weights, features) in self.offer_parts(user, u, offer).items():
            weights.learn(features, self.penalty[kind], error, variance)
        self.shared.learn(pulls, shared_penalty, error, variance)
        if is_turn(of_item.updates):
            penalty = self.penalty[kinds.TASTE]
            total = self.v_moment[item] + np.sqrt(penalty * self.noise) * self.starts[item]
            self.v[item] = np.linalg.solve(self.v_gram[item] + penalty * np.eye(len(total)), total)

        self.squares.append(present_error**2)
        self.rewards.append(reward)
        time = len(self.rewards)
        self.penalty_sums += time / variance * slopes * [slopes, slopes * np.log(self.penalty) + present_error]
        if is_turn(time):
            self.solve_shared()
        self.revise(of_user)

    def remember(self, user, item, residual):
        of_user = self.users[user]
        if not of_user.entry(item):
            with np.errstate(over="ignore"):
                of_user.history.append(Entry(item, mix(int(self.salts[user]), int(self.keys[item]) % 2**64) % 4))
        entry = of_user.entry(item)
        self.add_terms(of_user, [entry], -1)
        entry.count += 1
        entry.residual += residual
        self.add_terms(of_user, [entry], 1)

    def revise(self, user):
        if len(user.history) == max(self.policy.memory, 1):
            older_half = user.history[: max(len(user.history) // 2, 1)]
            settled = min(older_half, key=lambda entry: abs(entry.residual))
            user.gram, user.moment = self.sums_with(user, [settled])
            user.history.remove(settled)
        teaches = user.updates >= min(1.25 * user.taught_at, user.taught_at + 24)
        if teaches or user.updates % np.clip(user.updates // 16, 1, 8) == 0:
            self.solve_user(user)
        if teaches:
            self.add_terms(user, user.history, -1)
            for fold in range(4):
                others = [entry for entry in user.history if entry.fold != fold]
                user.taught[fold], _ = self.weights_from(user, others)
                user.taught[fold, : self.sizes.summary + 1], _ = self.weights_from(user, others, self.sizes.summary + 1)
            user.taught_at, user.taught_penalty = user.updates, self.penalty[kinds.MEMORY]
            self.add_terms(user, user.history, 1)
