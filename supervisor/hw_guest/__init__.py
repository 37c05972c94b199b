"""Programs that run inside the sandbox. They import only the standard library.

The supervisor copies this package to the sandbox's /runtime/bin, and never imports it. The client imports `archive`.
"""
