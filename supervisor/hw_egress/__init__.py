"""The egress proxy. It reads hostile bytes, so each operation gets two confined processes of its own.

    sandbox ── proxy ·· dialer
                 └───── the host that the dialer has connected it to

The proxy parses HTTP and TLS, and holds the operation's credentials. It has no file, and cannot make a connection.
The dialer holds each destination to the policy, connects, and hands the socket over. It reads nothing from a sandbox.

The supervisor copies this package and h11 under the sandbox root and runs it from there, so it imports
only those two and the standard library. Start reading at `server`.
"""
