"""The host that the supervisor runs on: its root folder, its programs and its key, and whether it is fit to serve."""
