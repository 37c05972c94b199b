"""The read-only part of a sandbox's root: which host folders a runtime may bind, and its generated /etc."""
