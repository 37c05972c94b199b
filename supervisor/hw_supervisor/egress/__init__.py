"""The egress proxy. It reads hostile bytes, so it is a process of its own, with no privilege.

It is staged under the sandbox root and run from there, so it imports only the standard library
and h11, and its own modules by relative name.
"""
