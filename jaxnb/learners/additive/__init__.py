"""A generalized additive model with pairwise interactions, fitted by empirical Bayes."""
