"""Measuring real runs: the crawler, machine roofs and the workflow recorder."""
