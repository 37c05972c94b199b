"""The browser adapter. It runs inside the sandbox, so it imports only the standard library.

It reads `browser_action`'s arguments on stdin, drives Chromium over the DevTools pipe, and prints
one line of JSON for each step as soon as that step has ended. `session.py` does the same for a session.
"""
