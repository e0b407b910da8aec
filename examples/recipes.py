"""Research recipes that customize the row weights and the column subset of each member."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.feature_selection import mutual_info_classif

import jaxnb

N_MEMBERS = 200
CFG = jaxnb.pav_gnb(n_members=N_MEMBERS, feature_fraction=0.1)
ALL_COLUMNS = jaxnb.bagged_nb(n_members=N_MEMBERS, pooling="mean")


def simulate_multi_label(rng):
    """Simulate 500 rows with three binary labels. Each label shifts four of the 30 columns."""
    Y, X = rng.integers(2, size=(500, 3)), rng.normal(size=(500, 30))
    X[:, :12] += 1.5 * Y.repeat(4, axis=1)
    return X, Y


def fit_bayesian_bootstrap(key, X, y):
    """Draw each member's row weights from a flat Dirichlet, so that no row is out-of-bag."""
    row_key, fit_key = jax.random.split(key)
    rows = len(y) * jax.random.dirichlet(row_key, jnp.ones(len(y)), (N_MEMBERS,))
    return jaxnb.fit(fit_key, X, y, ALL_COLUMNS, bags=jaxnb.Bags(rows=rows))


def fit_with_mutual_information_columns(key, X, y, n_columns=3):
    """Sample columns without replacement, in proportion to their mutual information with `y`."""
    column_key, fit_key = jax.random.split(key)
    information = mutual_info_classif(X, y, random_state=0) + 1e-6
    gumbel_noise = np.asarray(jax.random.gumbel(column_key, (N_MEMBERS, X.shape[1])))
    rank = np.argsort(np.argsort(-np.log(information)[None] - gumbel_noise))
    return jaxnb.fit(fit_key, X, y, CFG, bags=jaxnb.Bags(columns=rank < n_columns))


def pool_by_oob_accuracy(key, X, y, X_new):
    """Weight each member by its out-of-bag accuracy above the majority-class baseline."""
    bags = jaxnb.draw(key, X, y, CFG)
    params = jaxnb.fit(key, X, y, CFG, bags=bags)
    is_correct = jaxnb.member_posteriors(params, X).argmax(2) == y
    accuracy = is_correct.mean(1, where=bags.rows == 0)
    weights = np.maximum(accuracy - np.bincount(y).max() / len(y), 0)
    return jaxnb.pool(jaxnb.member_posteriors(params, X_new), weights=weights)


def sweep_feature_fractions(key, X, y, X_new, fractions):
    """Return posteriors [fractions, rows, classes]. `fractions` is traced, so it compiles once."""

    def compute_posterior(fraction):
        cfg = jaxnb.pav_gnb(n_members=N_MEMBERS, feature_fraction=fraction)
        return jaxnb.posterior(jaxnb.fit(key, X, y, cfg), X_new)

    return np.asarray(jax.jit(jax.vmap(compute_posterior))(jnp.asarray(fractions)))


def fit_semi_supervised(key, X, y, n_steps=20):
    """Run EM, with y = -1 for unlabeled rows. Yield each iteration's model and log likelihood.

    Each row is repeated once per class, weighted by its posterior probability of that class.
    """
    classes = np.arange(y.max() + 1)
    X_repeated, labels = X.repeat(len(classes), axis=0), np.tile(classes, len(X))
    weights = y[:, None] == classes
    is_possible = weights | (y[:, None] < 0)
    for _ in range(n_steps):
        bags = jaxnb.Bags(rows=weights.reshape(1, -1).astype(float))
        params = jaxnb.fit(key, X_repeated, labels, jaxnb.naive_bayes(), bags=bags)
        joint = np.where(is_possible, jaxnb.log_joint(params, X)[0], -np.inf)
        weights = softmax(joint, axis=1)
        yield params, logsumexp(joint, axis=1).mean()


def predict_multi_label(key, X, Y, X_new):
    """Return P(label = 1), [rows, labels], from one ensemble per label."""

    cfg = jaxnb.pav_gnb(n_members=N_MEMBERS, n_classes=2)  # A traced `y` requires `n_classes`.

    def predict_label(y):
        return jaxnb.posterior(jaxnb.fit(key, X, y, cfg), X_new)[:, 1]

    return np.asarray(jax.jit(jax.vmap(predict_label, in_axes=1, out_axes=1))(Y))


def main():
    key, rng = jax.random.key(0), np.random.default_rng(0)
    (X, Y), (X_new, Y_new) = simulate_multi_label(rng), simulate_multi_label(rng)
    y, y_new = Y[:, 0], Y_new[:, 0]

    def format_log_loss(posterior):
        return f"{-np.log(posterior[np.arange(len(y_new)), y_new]).mean():.3f}"

    mean_std = jaxnb.members(fit_bayesian_bootstrap(key, X, y)).mean[:, 0].std(0).mean()
    standard_error = X[y == 0].std(0).mean() / np.sqrt(np.sum(y == 0))
    print(f"Bayesian bootstrap: std of a mean {mean_std:.4f}, standard error {standard_error:.4f}")

    baseline_loss = format_log_loss(jaxnb.posterior(jaxnb.fit(key, X, y, CFG), X_new))
    params = fit_with_mutual_information_columns(key, X, y)
    informed_loss = format_log_loss(jaxnb.posterior(params, X_new))
    print(f"Columns by mutual information: log loss {informed_loss}, against {baseline_loss}")

    oob_loss = format_log_loss(pool_by_oob_accuracy(key, X, y, X_new))
    print(f"Members weighted by out-of-bag accuracy: log loss {oob_loss}, against {baseline_loss}")

    fractions = [0.1, 0.3, 0.6, 1.0]
    losses = map(format_log_loss, sweep_feature_fractions(key, X, y, X_new, fractions))
    print(f"Sweep: log loss {', '.join(losses)} at the fractions {fractions}")

    (first, _), *_, (last, _) = fit_semi_supervised(key, X, np.where(np.arange(len(y)) < 30, y, -1))
    before, after = (np.mean(jaxnb.predict(params, X_new) == y_new) for params in (first, last))
    print(f"Semi-supervised EM on 30 labels: accuracy {after:.3f}, against {before:.3f}")

    accuracies = np.mean((predict_multi_label(key, X, Y, X_new) > 0.5) == Y_new, axis=0)
    print(f"Multi-label: accuracies {accuracies}")


if __name__ == "__main__":
    main()
