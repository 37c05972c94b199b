"""The knock-out matrix: takes one wall away at a time, and records which probes notice.

This is the only code that can build a supervisor without a wall. It is not in the wheel, and it
works by patching the supervisor from outside, which has no switch for any of it.
"""
