"""Real tables fit as `read_csv` returns them, or after the fix that the error message suggests."""

import re

import numpy as np
import pandas as pd
import pytest

import jaxnb
from tests.support import DATA, KEY, assert_probabilities, mark_slow_after

DATA_DIRECTORY = DATA / "practical"
MANIFEST = DATA_DIRECTORY / "manifest.csv"
TASKS = "task in ('binary', 'multiclass')"
TABLE_NAMES = pd.read_csv(MANIFEST).query(TASKS)["name"].tolist() if MANIFEST.exists() else []

# The ambiguous columns of each table, with the cause that the error message must state.
REJECTED_COLUMNS = {
    "coupon": {"age": "numeric"},
    "hotel-reservations": {"Booking_ID": "identifier"},
    "hr-job-change": {"experience": "numeric", "last_new_job": "numeric"},
}


def fit_with_suggested_fixes(X, y, rejected_columns):
    likelihood = {}

    def fit_model():
        return jaxnb.fit(KEY, X, y, jaxnb.pav_gnb(n_members=3, likelihood=likelihood))

    for name, cause in rejected_columns.items():
        with pytest.raises(ValueError, match=f"Column '{name}' appears to .*{cause}") as error:
            fit_model()
        if "Drop the column" in str(error.value):
            X = X.drop(columns=name)
        else:
            likelihood.update(re.findall(r"likelihood=\{'(.*)': '(.*)'\}", str(error.value)))
    return fit_model()


@pytest.mark.skipif(
    not TABLE_NAMES, reason="set JAXNB_DATA to a directory with the practical tables"
)
@pytest.mark.parametrize("name", mark_slow_after(TABLE_NAMES, 2))
def test_real_table_fits_and_scores(name):
    X = pd.read_csv(DATA_DIRECTORY / f"{name}.csv.gz")
    y, is_held_out = X.pop("target"), np.arange(len(X)) % 4 == 0
    params = fit_with_suggested_fixes(
        X[~is_held_out], y[~is_held_out], REJECTED_COLUMNS.get(name, {})
    )
    posterior = np.asarray(jaxnb.posterior(params, X[is_held_out]))
    assert_probabilities(posterior)
    # On average, a class has a higher posterior on its rows than on the rows of other classes.
    is_true_class = y[is_held_out].to_numpy()[:, None] == params.classes[None]
    assert (
        posterior.mean(0, where=is_true_class) - posterior.mean(0, where=~is_true_class)
    ).mean() > 0
