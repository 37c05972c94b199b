"""The unprivileged HTTP service. It authenticates and forwards, and can start no process."""
