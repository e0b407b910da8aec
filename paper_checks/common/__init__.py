"""Utilities shared by the paper checks."""
