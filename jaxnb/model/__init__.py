"""The fitted model's container, `Params`, and its text and HTML display."""
