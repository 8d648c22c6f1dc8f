"""Speed benchmarks against SB3 and SBX."""
