"""The ensemble algorithm, its configuration, and the `Learner` interface."""
