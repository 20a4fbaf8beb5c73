"""Transforms of a model's graph, as it was traced. None imports torch."""
