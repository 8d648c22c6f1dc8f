"""Comparison of zoo algorithms over envs and seeds."""
