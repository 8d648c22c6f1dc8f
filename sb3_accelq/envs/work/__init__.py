"""Small operations and control tasks, each in its natural units.

Each env consumes the same random numbers whatever the actions, so agents with the same seed face the same noise.
"""
