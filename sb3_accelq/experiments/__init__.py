"""Implementations of the `sb3-accelq` subcommands reproduce, compare and bench."""
