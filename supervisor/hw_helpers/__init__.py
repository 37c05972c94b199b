"""Programs that parse what a sandbox wrote, so that the process with the signing key never does.

Each module has a `main()`, which the supervisor runs as the operation's uid. The supervisor copies this package and
rfc8785 under the sandbox root and runs it from there, so it imports only those two and the standard library.
"""
