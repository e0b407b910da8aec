"""CART decision trees with exact split search."""
