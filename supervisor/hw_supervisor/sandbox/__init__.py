"""One bwrap process tree: starting it, checking its walls at the gate, and moving its streams."""
