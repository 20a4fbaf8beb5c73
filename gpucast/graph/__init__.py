"""The graph of a step, its lifetimes, its transforms and its cache. Nothing here imports torch."""
