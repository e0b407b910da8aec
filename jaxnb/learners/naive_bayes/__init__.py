"""Naive Bayes and its likelihoods."""
