"""The egress proxy. It reads hostile bytes, so it is a process of its own, with no privilege.

The supervisor copies this package and h11 under the sandbox root and runs it from there, so it imports
only those two and the standard library. Start reading at `server`.
"""
