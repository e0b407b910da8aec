"""Replace the scores of an additive model's terms, or remove the terms."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxnb.backend.progress import show_progress
from jaxnb.inspection.additive_bins import MergedTerm, TableIndex, merge_term_tables
from jaxnb.inspection.additive_terms import Term, find_interactions
from jaxnb.inspection.effects import parse_term_name
from jaxnb.inspection.model_structure import read_additive_params
from jaxnb.inspection.scorecard import format_bins, format_term
from jaxnb.learners.additive.tabulation import AdditiveMember
from jaxnb.model.params import Params, ParamsLike
from jaxnb.tables.schema import Schema
from jaxnb.tables.values import format_values
from jaxnb.training.distributions import drop_training_scores


@show_progress
def edit_term(params: ParamsLike, term: Any, scores: Any) -> Params:
    """Return an additive model in which one term has new scores.

    Nothing is refitted or centered again, and `monotone` is not enforced. The edited bins get a
    standard error of 0, and neighboring bins with equal scores are listed as one afterwards.

    Args:
        params: A model fitted with `additive()`. It is not modified.
        term: A column name or index, a pair of them, or a scorecard `term` such as "a × b" or
            "(bias)".
        scores: One score for each of the term's records, in the order of `scorecard`; or a dict
            or Series from the `bin` of some records to their scores. A score is a number on the
            scorecard's scale, such as the log odds of the second class; a sequence with one number
            per class; or a dict like a record's `points`.

    Returns:
        The edited model.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [{"calls": n} for n in (0, 0, 0, 4, 4, 4)], [0, 0, 0, 1, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.additive())
        >>> edited = edit_term(params, "calls", [-0.5, 1.0])
        >>> [record["points"][1] for record in jaxnb.scorecard(edited)[1:]]
        [-0.5, 1.0]
    """
    params = read_additive_params("edit_term", params)
    schema, editor = params.schema, ScoreEditor(params)
    if (
        isinstance(term, str)
        and term == format_term(schema, ())
        and term not in schema.column_names
    ):
        for bias in read_scores(schema, term, [format_bins(schema, (), ())], scores).values():
            editor.members.bias[:] = bias - schema.origin
        return editor.build_params()
    columns = resolve_term(params, "term", term)
    merged = merge_term_tables(params)[columns]
    table_indices = merged.list_table_indices()
    if not table_indices:  # A term whose scores are all 0 has no records, but keeps its bins.
        table_indices = list(map(tuple, np.argwhere(merged.table.rows).tolist()))
    bin_names = [format_bins(schema, columns, merged.get_bins(index)) for index in table_indices]
    for index, record_scores in read_scores(schema, term, bin_names, scores).items():
        editor.set_scores(columns, merged, table_indices[index], record_scores)
    return editor.build_params()


@show_progress
def remove_terms(params: ParamsLike, terms: Any) -> Params:
    """Return an additive model in which `terms` contribute 0. Nothing is refitted.

    A fitted term averages 0, so the mean training logit does not change. A column's interactions
    and calendar terms are separate terms: list them too if the model must ignore the column.

    Args:
        params: A model fitted with `additive()`. It is not modified.
        terms: A list of terms, each as in `edit_term`; or the name of one.

    Returns:
        The model without `terms`. It still reads the same input columns.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [{"calls": n} for n in (0, 0, 0, 4, 4, 4)], [0, 0, 0, 1, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.additive())
        >>> [record["term"] for record in jaxnb.scorecard(remove_terms(params, ["calls"]))]
        ['(bias)']
    """
    params = read_additive_params("remove_terms", params)
    schema, interactions = params.schema, find_interactions(params.model)
    is_name = isinstance(terms, tuple) and terms in schema.column_names
    if isinstance(terms, tuple) and find_term_columns(schema, terms) in interactions:
        raise ValueError(
            f"terms is {terms!r}, which can mean one interaction or two columns. Pass "
            f"{[terms]!r} for the interaction, or {list(terms)!r} for the columns."
        )
    is_single = is_name or isinstance(terms, str) or not isinstance(terms, Iterable)
    editor = ScoreEditor(params)
    for term in [terms] if is_single else terms:
        editor.remove_term(resolve_term(params, "An item of terms", term))
    return editor.build_params()


class ScoreEditor:
    """Writes scores to a copy of a model's members, so that their mean has those scores."""

    def __init__(self, params: Params) -> None:
        (self.ensemble,), self.params = params.model.ensembles, params
        self.members: AdditiveMember = jax.tree.map(np.array, self.ensemble.members)
        self.bins = jax.device_get(self.ensemble.shared.bins)
        self.slots = find_interactions(params.model)

    def set_scores(self, term: Term, merged: MergedTerm, index: TableIndex, scores: Any) -> None:
        indices = [bin_.indices for bin_ in merged.get_bins(index)]
        if len(term) == 1:
            stored_bins = self.bins.first[term[0]] + np.array(indices[0])
            self.members.columns.scores[:, stored_bins] = scores
            self.members.columns.error[:, stored_bins] = 0
            return
        # The members without this interaction contribute 0 to its mean.
        scale = len(self.members.bias) / len(self.slots[term])
        for slot in self.slots[term]:
            self.members.interactions.scores[slot][np.ix_(*indices)] = scale * scores
            self.members.interactions.error[slot][np.ix_(*indices)] = 0

    def remove_term(self, term: Term) -> None:
        if len(term) == 1:
            stored_bins = np.flatnonzero(self.bins.column == term[0])
            self.members.columns.scores[:, stored_bins] = 0
            self.members.columns.error[:, stored_bins] = 0
            return
        for slot in self.slots[term]:
            for array in (self.members.pairs, *self.members.interactions):
                array[slot] = 0

    def build_params(self) -> Params:
        ensemble = replace(self.ensemble, members=self.members)
        model = self.params.model._replace(ensembles=(ensemble,))
        return replace(drop_training_scores(self.params), model=model)


def find_term_columns(schema: Schema, term: Any) -> Term:
    """Return the ascending column indices of `term`, or () if it names an unknown column."""
    names = term
    if isinstance(term, str) and term not in schema.column_names:
        names = parse_term_name(schema, term)
    is_pair = isinstance(names, tuple | list) and names not in schema.column_names
    try:
        return tuple(sorted(map(schema.find_column, names if is_pair else [names])))
    except (ValueError, TypeError):
        return ()


def resolve_term(params: Params, argument: str, term: Any) -> Term:
    """Return the ascending column indices of `term`, which the model must have."""
    schema, interactions = params.schema, find_interactions(params.model)
    columns = find_term_columns(schema, term)
    if len(columns) != 1 and columns not in interactions:
        pairs = [format_term(schema, pair) for pair in interactions]
        alternative = f", or one of the interactions {format_values(pairs)}" if pairs else ""
        raise ValueError(
            f"{argument} is {term!r}, but the model has no such term. Pass one of the columns "
            f"{format_values(schema.column_names)}{alternative}."
        )
    return columns


def read_scores(
    schema: Schema, term: Any, bin_names: list[str], scores: Any
) -> dict[int, np.ndarray]:
    """Map the index of each edited record to its new scores, one per logit."""
    # A pandas Series is matched by label if its index holds text, and otherwise by position.
    if hasattr(scores, "items") and any(isinstance(name, str) for name, _ in scores.items()):
        scores = dict(scores.items())
    if isinstance(scores, Mapping):
        for name in scores:
            if (n_matches := bin_names.count(name)) != 1:
                raise ValueError(
                    f"scores has the key {name!r}, which matches {n_matches} bins of the term "
                    f"{term!r}. Use one of {format_values(bin_names, 12)}, or pass a list."
                )
        entries = {bin_names.index(name): score for name, score in scores.items()}
    else:
        is_sequence = np.iterable(scores) and not isinstance(scores, str)
        entries = dict(enumerate(scores if is_sequence else [scores]))
        if len(entries) != len(bin_names):
            raise ValueError(
                f"scores has length {len(entries)}, but the term {term!r} has {len(bin_names)} "
                f"records. Pass one score for each of {format_values(bin_names, 12)}."
            )
    return {index: read_score(schema, bin_names[index], entry) for index, entry in entries.items()}


def read_score(schema: Schema, bin_name: str, score: Any) -> np.ndarray:
    labels = schema.output_names.tolist()
    try:
        ordered = [score[label] for label in labels] if isinstance(score, Mapping) else score
        values = np.atleast_1d(np.asarray(ordered, float))
    except (KeyError, ValueError, TypeError):
        values = np.zeros(0)
    if schema.n_outputs == 2 and values.shape == (2,):
        values = np.diff(values)
    if values.shape != (schema.n_logits,) or not (np.abs(values) < np.finfo("f4").max).all():
        expected = "a finite number" if schema.n_logits == 1 else "one finite number per class"
        raise ValueError(f"scores has {score!r} for the bin {bin_name!r}. Pass {expected}.")
    return values
