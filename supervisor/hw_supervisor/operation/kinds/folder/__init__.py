"""The kinds of operation on a lasting folder. Whatever opens a path in it does so inside the sandbox."""
