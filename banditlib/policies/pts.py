"""Particle Thompson sampling for matrix factorisation (Kawale et al., NeurIPS 2015)."""

import math
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from banditlib.compiled.draws import mix, normal, normals, uniform
from banditlib.compiled.jit import Record, kernel, rare_kernel
from banditlib.compiled.lanes import scratch_like
from banditlib.compiled.linalg import add_outer, add_scaled, cholesky, dot
from banditlib.policies import particles
from banditlib.policies.base import Event, Layout, Shape
from banditlib.policies.factor_model import FactorModel


class PTS(FactorModel):
    """Each particle holds a draw q of every item's vector, and every user's posterior given those draws.

    A particle's `sums` are A with b as one more row, and its `root` is L with L⁻¹b as one more row, where A = L Lᵀ.
    When shards are merged they must agree on which particle is which, so resampling waits for the window's end, and
    an item's new terms wait in `added`.
    """

    name: ClassVar[str] = "pts"

    particles: int = Field(10, ge=1, le=100)
    """Number of particles."""
    resample_below: float = Field(0.5, ge=0, le=1)
    """Particles are resampled when their effective number falls below this share. With 1, any unequal weights are."""

    def layout(self, shape: Shape) -> Layout:
        vectors = (self.particles, self.factors)
        sums = (self.particles, self.factors + 1, self.factors)
        return Layout(
            user={"generation": (), "theta": (self.factors,), "sums": sums, "root": sums},
            item={"generation": (), "key": (), "draws": vectors, "means": vectors, "sums": sums},
            item_sums={"added": sums},
            shared=particles.fields(self.particles),
            shared_sums={"log_weights": (self.particles,)},
        )

    def constants(self, shape: Shape) -> dict[str, float]:
        return super().constants(shape) | {"merged": shape.merged}

    def start_users(self, users: np.ndarray, keys: np.ndarray) -> None:
        users["generation"] = particles.UNRELATED
        users["sums"] = self.user_penalty * np.eye(self.factors + 1, self.factors)
        users["root"] = np.sqrt(users["sums"])

    def start_items(self, items: np.ndarray, keys: np.ndarray) -> None:
        items["generation"] = particles.UNRELATED
        items["key"] = particles.storable(keys)
        items["sums"] = self.item_penalty * np.eye(self.factors + 1, self.factors)
        draws = normals(keys, self.particles * self.factors)
        items["draws"] = math.sqrt(self.item_variance) * draws.reshape(items["draws"].shape)

    def clear_hidden(self, items: np.ndarray) -> None:
        items["means"] = 0.0

    def start_shared(self, shared: np.ndarray, keys: np.ndarray) -> None:
        particles.start(shared, keys)

    @staticmethod
    @kernel
    def score(
        settings: Record, shared: Record, user: Record, items: Any, candidates: Any, event: Event, scores: Any
    ) -> float:
        if event.explore:
            particle = particles.pick(shared, uniform(event.key, 0))
            deviation = math.sqrt(settings.noise_variance)
        else:
            particle = particles.heaviest(shared)
            deviation = 0.0
        root = user.root[particles.ancestor(shared, user, particle)]
        p = scratch_like(user.theta)
        _draw(root, deviation, mix(event.key, 1), p)
        for k in range(len(candidates)):
            item = items[candidates[k]]
            vectors = item.draws if event.explore else item.means
            q = vectors[particles.ancestor(shared, item, particle)]
            scores[k] = dot(p, q)
        return 0.0

    @staticmethod
    @kernel
    def update(settings: Record, shared: Record, user: Record, item: Record, event: Event, reward: float) -> None:
        p = scratch_like(user.theta)
        for particle in range(len(shared.weights)):
            root = user.root[particles.ancestor(shared, user, particle)]
            q = item.draws[particles.ancestor(shared, item, particle)]
            _whiten(root, q, p)
            variance = settings.noise_variance * (1.0 + dot(p, p))
            error = reward - dot(p, root[-1])
            shared.log_weights[particle] -= 0.5 * (math.log(variance) + error * error / variance)
        _catch_up(shared, user, item)  # Ties a new item's draws to the particles that were weighed with them.
        particles.reweigh(shared, 0.0 if settings.merged else settings.resample_below)
        _catch_up(shared, user, item)

        item_sums = item.added if settings.merged else item.sums
        deviation = math.sqrt(settings.noise_variance)
        for particle in range(len(shared.weights)):
            _add_event(user.sums[particle], item.draws[particle], reward)
            _factorise(user.sums[particle], user.root[particle])
            _draw(user.root[particle], deviation, mix(event.key, 2 + particle), p)
            _add_event(item_sums[particle], p, reward)
        _draw_item(settings, item)
        heaviest = particles.heaviest(shared)
        _draw(user.root[heaviest], 0.0, 0, user.theta)

    @staticmethod
    @kernel
    def amend(
        settings: Record, shared: Record, user: Record, item: Record, event: Event, earlier: float, reward: float
    ) -> None:
        """Resampling cannot be taken back, so the rise is learnt as a further event."""
        _update(settings, shared, user, item, event, reward - earlier)

    @staticmethod
    @kernel
    def fold_item(settings: Record, shared: Record, item: Record) -> None:
        if item.updates > 0:
            particles.inherit(shared, item, item.sums)
            item.generation = shared.generation
            for index in np.ndindex(item.sums.shape):
                item.sums[index] += item.added[index]
                item.added[index] = 0.0
            _draw_item(settings, item)

    @staticmethod
    @kernel
    def refresh_shared(settings: Record, shared: Record) -> None:
        particles.reweigh(shared, settings.resample_below)


_update = PTS.update


@kernel
def _catch_up(shared: Record, user: Record, item: Record) -> None:
    particles.inherit(shared, user, user.sums)
    particles.inherit(shared, item, item.draws)
    particles.inherit(shared, item, item.sums)
    user.generation = item.generation = shared.generation


@kernel
def _add_event(sums: Any, vector: Any, reward: float) -> None:
    add_outer(sums[:-1], vector, 1.0)
    add_scaled(sums[-1], vector, reward)


@rare_kernel
def _draw_item(settings: Record, item: Record) -> None:
    """Draw the item's vector afresh in every particle."""
    key = mix(int(item.key), int(item.updates))
    deviation = math.sqrt(settings.noise_variance)
    roots = scratch_like(item.sums)
    count, rows, columns = roots.shape
    for particle in range(count):
        root = roots[particle]
        for i in range(rows):
            for j in range(columns):
                root[i, j] = item.sums[particle, i, j] + item.added[particle, i, j]
        _factorise(root, root)
        _draw(root, deviation, mix(key, particle), item.draws[particle])
        _draw(root, 0.0, 0, item.means[particle])


@kernel
def _factorise(sums: Any, root: Any) -> None:
    """Turn (A, b) into (L, L⁻¹b). The two may be one array."""
    cholesky(sums[:-1], root)
    _whiten(root, sums[-1], root[-1])


@kernel
def _whiten(root: Any, vector: Any, out: Any) -> None:
    """out = L⁻¹ vector"""
    for i in range(len(out)):
        rest = vector[i]
        for j in range(i):
            rest -= root[i, j] * out[j]
        out[i] = rest / root[i, i]


@kernel
def _draw(root: Any, deviation: float, key: int, out: Any) -> None:
    """out = L⁻ᵀ(L⁻¹b + σε), a draw from N(A⁻¹b, σ²A⁻¹)."""
    size = len(out)
    for i in range(size - 1, -1, -1):
        noise = deviation * normal(key, i) if deviation > 0.0 else 0.0
        rest = root[size, i] + noise
        for j in range(i + 1, size):
            rest -= root[j, i] * out[j]
        out[i] = rest / root[i, i]
