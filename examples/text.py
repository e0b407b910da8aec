"""Combine token counts with other columns, to predict the SciPy module of a function or class."""

import inspect

import jax
import numpy as np
import pandas as pd
from scipy import linalg, optimize, signal, spatial, stats
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import train_test_split

import jaxnb


def extract_features(api_object):
    docstring = inspect.getdoc(api_object)
    return {
        "text": docstring.split("Parameters\n")[0].split("Examples\n")[0],
        "kind": "class"
        if inspect.isclass(api_object)
        else "function"
        if callable(api_object)
        else "other",
        "log lines": np.log1p(docstring.count("\n")),
        "has references": "References\n" in docstring,
    }


table = pd.DataFrame(
    extract_features(getattr(module, name)) | {"module": module.__name__}
    for module in (linalg, optimize, signal, spatial, stats)
    for name in module.__all__
    if inspect.getdoc(getattr(module, name))
)
y = table.pop("module")
train, test, y_train, y_test = train_test_split(table, y, stratify=y, random_state=0)
vectorizer = CountVectorizer(stop_words="english").fit(train["text"])


def add_token_counts(rows):
    """Replace the text by one sparse count column per token, which jaxnb models as multinomial."""
    counts, names = vectorizer.transform(rows["text"]), vectorizer.get_feature_names_out()
    token_counts = pd.DataFrame.sparse.from_spmatrix(counts, rows.index, names)
    return rows.drop(columns="text").join(token_counts.add_prefix("word "))


params = jaxnb.fit(jax.random.key(0), add_token_counts(train), y_train, jaxnb.pav_gnb(alpha=0.1))
accuracy = np.mean(jaxnb.predict(params, add_token_counts(test)) == y_test)

print(params)
print(f"Accuracy on {len(test)} held-out docstrings: {accuracy:.3f}")

# These queries have only text. The other columns are missing, and contribute no evidence.
queries = ["design a lowpass filter", "eigenvalues of a banded matrix"]
query_table = pd.DataFrame({"text": queries}, columns=table.columns)
for query, module in zip(
    queries, jaxnb.predict(params, add_token_counts(query_table)), strict=True
):
    print(f"{query!r}: {module}")
