"""The probes of the proxy's own walls and of its credentials, with their decoys, their witnesses and their control."""
