"""Explanations, permutation importance, effects, scorecards and summaries."""
