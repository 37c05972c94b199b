"""What is allowed, and how a sandbox is to be built. These modules compute values, and touch nothing."""
