"""The policies written slowly and plainly, with a full inversion at every event.

Each takes its settings and its seeded starts from an untrained `Learner`, and nothing else.
"""

from collections import defaultdict
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.linalg import cholesky, inv, norm, solve

from banditlib.compiled import draws
from banditlib.core.times import DAY

mix = njit(draws.mix)


class Visit(NamedTuple):
    user: int
    context: np.ndarray
    time: int
    key: int
    explore: bool = True


class Ridge:
    def __init__(self, size, penalty, prior_mean=0.0):
        self.gram, self.moment = penalty * np.eye(size), penalty * (np.zeros(size) + prior_mean)
        self.inverse, self.count = inv(self.gram), 0

    def add(self, vector, target):
        self.gram, self.moment = self.gram + np.outer(vector, vector), self.moment + target * vector
        self.inverse, self.count = inv(self.gram), self.count + 1

    @property
    def mean(self):
        return self.inverse @ self.moment

    def width(self, vector):
        return np.sqrt(vector @ self.inverse @ vector)


class Reference:
    def __init__(self, learner):
        self.settings = learner.policy
        self.users, self.items = learner.users.copy(), learner.items.records.copy()
        self.shared = learner.shared.records[0].copy()
        self.features = self.items["features"]
        self.updates = 0
        self.start()

    def start(self):
        pass

    def epsilon(self):
        return 0.0

    def observe(self, visit, item, reward):
        self.updates += 1
        self.learn(visit, item, reward)


class Random(Reference):
    def epsilon(self):
        return 1.0

    def score(self, visit, item):
        return 0.0

    def learn(self, visit, item, reward):
        pass


class MeanReward(Reference):
    def start(self):
        self.rewards = defaultdict(list)

    def score(self, visit, item):
        return np.mean(self.rewards[item] or [0.0])

    def learn(self, visit, item, reward):
        self.rewards[item].append(reward)


class EpsilonGreedy(MeanReward):
    def epsilon(self):
        return self.settings.epsilon


class UCB1(MeanReward):
    def score(self, visit, item):
        mean, count = super().score(visit, item), len(self.rewards[item])
        if not visit.explore:
            return mean
        return mean + self.settings.alpha * np.sqrt(2 * np.log(self.updates) / count) if count else np.finfo(float).max


class Linear(Reference):
    """LinUCB over whichever regression and vector `locate` gives."""

    def score(self, visit, item):
        model, vector = self.locate(visit, item)
        return vector @ model.mean + visit.explore * self.settings.alpha * model.width(vector)

    def learn(self, visit, item, reward):
        model, vector = self.locate(visit, item)
        model.add(vector, reward)


class LinUCB(Linear):
    def start(self):
        self.models = defaultdict(lambda: Ridge(self.features.shape[1], self.settings.lambda_user))

    def locate(self, visit, item):
        return self.models[visit.user], self.features[item]


class Disjoint(Linear):
    def start(self):
        self.models = [Ridge(len(item["moment"]), self.settings.lambda_item) for item in self.items]

    def locate(self, visit, item):
        return self.models[item], visit.context


class ExploreCommit(Disjoint):
    def epsilon(self):
        return float(self.updates < self.settings.explore_updates)

    def score(self, visit, item):
        return visit.context @ self.models[item].mean

    def learn(self, visit, item, reward):
        if self.updates <= self.settings.explore_updates:
            super().learn(visit, item, reward)


class Hybrid(Linear):
    """One ridge regression over (β, θ₁, θ₂, …)."""

    def start(self):
        sizes = self.shared["moment"].size, self.items["moment"].size
        self.model = Ridge(sum(sizes), np.repeat([self.settings.lambda_shared, self.settings.lambda_item], sizes))

    def locate(self, visit, item):
        own = np.kron(np.eye(len(self.items))[item], visit.context)
        return self.model, np.concatenate([np.kron(visit.context, self.features[item]), own])


class Alternating(Reference):
    """A regression per user on z = (x, v), and one per item on θᵛ."""

    def start(self):
        settings, self.observed = self.settings, self.features.shape[1]
        self.user_models = [Ridge(self.observed + settings.hidden, settings.lambda_user) for _ in self.users]
        self.item_models = [Ridge(settings.hidden, settings.lambda_item) for _ in self.items]
        self.theta, self.hidden = np.zeros((len(self.users), self.observed + settings.hidden)), self.items["hidden"]

    def z(self, item):
        return np.concatenate([self.features[item], self.hidden[item]])

    def add_to_item(self, item, theta, reward):
        self.item_models[item].add(theta[self.observed :], reward - self.features[item] @ theta[: self.observed])


class ALSGreedy(Alternating):
    def epsilon(self):
        return min(1.0, self.settings.epsilon_scale / (1 + self.updates))

    def score(self, visit, item):
        return self.z(item) @ self.theta[visit.user]

    def learn(self, visit, item, reward):
        self.user_models[visit.user].add(self.z(item), reward)
        self.theta[visit.user] = self.user_models[visit.user].mean
        self.add_to_item(item, self.theta[visit.user], reward)
        self.hidden[item] = self.item_models[item].mean


class HLinUCB(Alternating):
    def start(self):
        super().start()
        self.solved_users, self.solved_items = deepcopy(self.user_models), deepcopy(self.item_models)
        self.solve_at = set(np.minimum(np.arange(1, 10_000), self.settings.max_update_window).cumsum())

    def alphas(self, user, item):
        s = self.settings
        if s.exploration == "constant":
            return s.alpha_user, s.alpha_item

        def lemma1(size, t, penalty, input_norm, own_norm):
            noise = np.sqrt(size * np.log((penalty * size + t * input_norm**2) / (penalty * size * s.delta)))
            drift = sum(s.convergence_rate**step for step in range(1, t + 1))
            return noise + np.sqrt(penalty) * own_norm + 2 / np.sqrt(penalty) * drift

        return (
            lemma1(self.observed, user.count, s.lambda_user, s.max_item_norm, s.max_user_norm),
            lemma1(s.hidden, item.count, s.lambda_item, s.max_user_norm, s.max_item_norm),
        )

    def score(self, visit, item):
        theta, user_model, item_model = self.theta[visit.user], self.solved_users[visit.user], self.solved_items[item]
        widths = user_model.width(self.z(item)), item_model.width(theta[self.observed :])
        return self.z(item) @ theta + visit.explore * np.dot(self.alphas(user_model, item_model), widths)

    def learn(self, visit, item, reward):
        settings, user_model, item_model = self.settings, self.user_models[visit.user], self.item_models[item]
        before = self.theta[visit.user].copy()
        user_model.add(self.z(item), reward)
        if user_model.count in self.solve_at:
            self.solved_users[visit.user] = deepcopy(user_model)
            self.theta[visit.user] = _project(user_model.mean, settings.max_user_norm)
        self.add_to_item(item, before if settings.item_step_theta == "before" else self.theta[visit.user], reward)
        if item_model.count in self.solve_at:
            self.solved_items[item] = deepcopy(item_model)
            room = np.sqrt(max(settings.max_item_norm**2 - norm(self.features[item]) ** 2, 0))
            self.hidden[item] = _project(item_model.mean, room)


def _project(vector, radius):
    return vector * radius / norm(vector) if norm(vector) > radius else vector


class UCBPMF(Reference):
    def start(self):
        size, noise = self.settings.factors, self.settings.noise_variance
        self.p = [Ridge(size, noise / self.settings.user_variance, mean) for mean in self.users["theta"]]
        self.q = [Ridge(size, noise / self.settings.item_variance, mean) for mean in self.items["hidden"]]

    def score(self, visit, item):
        models = self.p[visit.user], self.q[item]
        p, q = (model.mean for model in models)
        user_spread, item_spread = (self.settings.noise_variance * model.inverse for model in models)
        variance = np.trace(user_spread @ item_spread) + q @ user_spread @ q + p @ item_spread @ p
        return p @ q + visit.explore * self.settings.alpha * np.sqrt(variance)

    def learn(self, visit, item, reward):
        p, q = self.p[visit.user].mean, self.q[item].mean
        self.p[visit.user].add(q, reward)
        self.q[item].add(p, reward)


class SGDMF(Reference):
    """Keeps each day's events, and makes one pass over them that night."""

    def start(self):
        self.p, self.q, self.waiting, self.day = self.users["theta"], self.items["hidden"], [], 0

    def pass_night(self, visit):
        if visit.time // DAY > self.day:
            rate, penalty = self.settings.learning_rate, self.settings.penalty
            for user, item, reward in self.waiting:
                p, q = self.p[user].copy(), self.q[item].copy()
                self.p[user, 1:] += rate * ((reward - p @ q) * q - penalty * p)[1:]
                self.q[item] += rate * ((reward - p @ q) * p - penalty * q)
            self.waiting, self.day = [], visit.time // DAY

    def score(self, visit, item):
        self.pass_night(visit)
        return self.p[visit.user] @ self.q[item]

    def learn(self, visit, item, reward):
        self.pass_night(visit)
        self.waiting.append((visit.user, item, reward))


class Particle(NamedTuple):
    users: dict
    items: dict
    draws: dict


class PTS(Reference):
    """Resamples by copying whole particles, which hold the users and items seen so far."""

    resample_last = False

    def start(self):
        self.particles = [Particle({}, {}, {}) for _ in range(self.settings.particles)]
        self.weights, self.resamplings = np.full(len(self.particles), 1 / len(self.particles)), 0

    def parts(self, index, user, item):
        particle, s = self.particles[index], self.settings
        return (
            particle.users.get(user) or Ridge(s.factors, s.noise_variance / s.user_variance),
            particle.items.get(item) or Ridge(s.factors, s.noise_variance / s.item_variance),
            particle.draws.get(item, self.items["draws"][item, index]),
        )

    def draw(self, model, key):
        noise = draws.normals(np.array([key]), self.settings.factors)[0]
        return model.mean + solve(cholesky(model.gram / self.settings.noise_variance).T, noise)

    def score(self, visit, item):
        if not visit.explore:
            user_model, item_model, _ = self.parts(self.weights.argmax(), visit.user, item)
            return user_model.mean @ item_model.mean
        index = np.searchsorted(self.weights.cumsum(), draws.uniforms(np.array([visit.key]), 1)[0, 0])
        user_model, _, q = self.parts(index, visit.user, item)
        return self.draw(user_model, mix(visit.key, 1)) @ q

    def learn(self, visit, item, reward):
        for index, particle in enumerate(self.particles):
            user_model, item_model, q = self.parts(index, visit.user, item)
            variance = self.settings.noise_variance * (1 + user_model.width(q) ** 2)
            self.weights[index] *= np.exp(-((reward - q @ user_model.mean) ** 2) / (2 * variance)) / np.sqrt(variance)
            particle.users[visit.user], particle.items[item], particle.draws[item] = user_model, item_model, q
        self.weights /= self.weights.sum()
        steps = [self.resample, lambda: self.move(visit, item, reward)]
        for step in reversed(steps) if self.resample_last else steps:
            step()

    def resample(self):
        count = len(self.particles)
        if 1 / (self.weights @ self.weights) < self.settings.resample_below * count:
            self.resamplings += 1
            offset = draws.uniforms(np.array([int(self.shared["key"])]), self.resamplings)[0, -1]
            parents = np.searchsorted(self.weights.cumsum(), (np.arange(count) + offset) / count)
            self.particles = [deepcopy(self.particles[parent]) for parent in parents]
            self.weights[:] = 1 / count

    def move(self, visit, item, reward):
        for index, particle in enumerate(self.particles):
            user_model, item_model = particle.users[visit.user], particle.items[item]
            user_model.add(particle.draws[item], reward)
            item_model.add(self.draw(user_model, mix(visit.key, 2 + index)), reward)
            key = mix(int(self.items["key"][item]), item_model.count)
            particle.draws[item] = self.draw(item_model, mix(key, index))


class MergedPTS(PTS):
    """Windows of one event: resampling comes at the window's end."""

    resample_last = True


REFERENCES = {
    "als-greedy": ALSGreedy,
    "epsilon-greedy": EpsilonGreedy,
    "explore-commit": ExploreCommit,
    "hlinucb": HLinUCB,
    "linucb": LinUCB,
    "linucb-disjoint": Disjoint,
    "linucb-hybrid": Hybrid,
    "pts": PTS,
    "random": Random,
    "sgd-mf": SGDMF,
    "ucb-pmf": UCBPMF,
    "ucb1": UCB1,
}
