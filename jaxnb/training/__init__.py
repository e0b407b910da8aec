"""Argument validation, dependent-row detection, and the fit pipeline."""
