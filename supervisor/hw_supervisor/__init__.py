"""The privileged daemon. Start reading at `operation/perform.py`; docs/architecture.md has a map of the folders."""
