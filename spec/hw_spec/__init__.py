"""What the API, the worker and the supervisor say to each other, and the files that configure them."""

__version__ = "0.2.0"
