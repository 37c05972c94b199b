"""The battery: contracts that hold the right answers, the targets they are tried on, and the lab."""
