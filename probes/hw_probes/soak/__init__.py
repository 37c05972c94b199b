"""The soak: a long mixed load on a private stack, with faults, in which every result is checked against a witness."""
