"""Observation trees, validation of arrays against spaces, and action encoding."""
