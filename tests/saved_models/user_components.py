"""Custom likelihood, learners and pooling. Stored pickles reference these names; do not rename."""

from dataclasses import dataclass

import jax.numpy as jnp

from jaxnb.learners import Density, Learner, Likelihood, NaiveBayes


@dataclass(frozen=True)
class Exponential(Likelihood):
    pseudo_count: float = 1.0

    def features(self, shared, x, label):
        return x[:, None]

    def smooth(self, shared, sums, columns):
        rate = (sums.weight + self.pseudo_count) / (sums.features[:, 0] + self.pseudo_count)
        return Density(-rate[:, None], jnp.log(rate))


@dataclass(frozen=True)
class NearestMean(Learner):
    temperature: float = 1.0

    def prepare(self, data, y, weight, n_classes):
        return jnp.arange(n_classes)

    def fit(self, key, classes, data, y, weight, columns):
        class_weight = jnp.where(y[None] == classes[:, None], weight[None], 0)
        return {"means": class_weight @ data.values / class_weight.sum(1, keepdims=True)}

    def log_scores(self, classes, member, data):
        return -((data.values[:, None] - member["means"][None]) ** 2).sum(2) / self.temperature


class TemperedNaiveBayes(NaiveBayes):
    def log_scores(self, shared, member, data):
        return super().log_scores(shared, member, data) / 4


def pool_median(posteriors):
    return jnp.median(posteriors, axis=0)
