"""`nox -s bench`: our costs as ratios to other ways of running the same program, taken in one run."""
