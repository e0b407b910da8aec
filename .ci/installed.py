"""Fit and predict with an installed jaxnb that has no extras, outside the checkout."""

from pathlib import Path

import jax

import jaxnb

package_directory = Path(jaxnb.__file__).parent
assert "site-packages" in package_directory.parts, package_directory
assert (package_directory / "py.typed").exists()
X, y = [[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"]
assert jaxnb.predict(jaxnb.fit(jax.random.key(0), X, y), X).tolist() == y
print("The installed package fits and predicts.")
