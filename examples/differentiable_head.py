"""Learn features by differentiating through `fit`: naive Bayes as the head of a small network."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxnb

N_FEATURES, N_STEPS, LEARNING_RATE = 12, 150, 0.3
CFG = jaxnb.pav_gnb(n_members=16, feature_fraction=0.75)

pixels, digits = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(pixels / 16 - 0.3, digits, random_state=0)


def compute_features(weights: jax.Array, X: np.ndarray) -> jax.Array:
    return jnp.tanh(X @ weights)


def compute_loss(weights: jax.Array, key: jax.Array) -> jax.Array:
    """Fit the head on the even rows, and return its log loss on the odd rows."""
    params = jaxnb.fit(key, compute_features(weights, X[::2]), y[::2], CFG)
    log_posterior = jaxnb.log_posterior(params, compute_features(weights, X[1::2]))
    return -jnp.take_along_axis(log_posterior, y[1::2, None], axis=1).mean()


@jax.jit
def update_weights(weights: jax.Array, key: jax.Array) -> jax.Array:
    return weights - LEARNING_RATE * jax.grad(compute_loss)(weights, key)


def compute_test_accuracy(weights: jax.Array) -> float:
    params = jaxnb.fit(jax.random.key(0), compute_features(weights, X), y, CFG)
    return np.mean(jaxnb.predict(params, compute_features(weights, X_test)) == y_test)


init_key, *step_keys = jax.random.split(jax.random.key(0), 1 + N_STEPS)
weights = 0.1 * jax.random.normal(init_key, (X.shape[1], N_FEATURES))
print(f"Accuracy on {N_FEATURES} random features: {compute_test_accuracy(weights):.3f}")
for key in step_keys:
    weights = update_weights(weights, key)
print(f"Accuracy on {N_FEATURES} learned features: {compute_test_accuracy(weights):.3f}")
