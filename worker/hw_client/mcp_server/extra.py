"""Says how to get the MCP SDK, which only this package's `mcp` extra installs."""

import importlib.metadata

from hw_spec.errors import refuse


def require() -> None:
    """Raises InputError unless the SDK has a version that pyproject.toml allows."""
    try:
        version = importlib.metadata.version("mcp")
    except importlib.metadata.PackageNotFoundError:
        found = "it is not installed"
    else:
        major, minor, *_ = [*version.split("."), ""]
        if major == "2" and minor.isdigit() and int(minor) >= 4:
            return
        found = f"version {version} is installed"
    fix = "Install the extra humanwork-sandbox[mcp], as with `pip install '.[mcp]'` in this package's checkout."
    raise refuse("", f"The MCP server needs the package mcp, 2.4 or a later 2.x, and {found}. {fix}")
