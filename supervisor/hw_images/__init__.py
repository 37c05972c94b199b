"""`hw-supervisor runtime`: adds images to a sandbox root. The daemon imports none of it."""
