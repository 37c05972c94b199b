"""What a run keeps between its operations: inert copies of its files, and the outcome of each dispatch.

stores/<org>/<run>/index.json     the truth: which path is which blob
stores/<org>/<run>/files/blobs/   written once by the daemon, never changed
stores/<org>/<run>/files/views/   trees of hard links to blobs, lent to slots as their input
stores/<org>/<run>/ops/           what became of each dispatch

A run with a lasting folder has no blobs. Its store keeps notes on that folder, and decides how long it lives.
"""
