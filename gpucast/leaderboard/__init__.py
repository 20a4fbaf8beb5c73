"""Baselines, and the runs that score them beside the network."""
