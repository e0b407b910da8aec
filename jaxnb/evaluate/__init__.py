"""Model evaluation: cross-validation, out-of-bag estimates, uncertainty and data drift."""
