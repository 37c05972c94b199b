"""`hw-host`, which root runs to prepare and qualify a worker host. No daemon imports it."""
