"""The socket, the signals, status and metrics. It chooses the mode's parts once, and wires them together."""
