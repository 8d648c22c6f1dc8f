"""Readers of offline datasets."""
