"""The soak: a long mixed load on a private stack, with kills, and then a search for whatever it left."""
