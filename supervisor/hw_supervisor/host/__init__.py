"""Whether this host can run sandboxes in each mode, and how to fix it when it cannot."""
