"""The deep algorithms and their engine."""
