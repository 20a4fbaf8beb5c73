"""Answers from a checkpoint: predict, sweep, explain and calibrate."""
