"""The privileged daemon. `operation.py` is the place to start reading."""
