"""A package, so that a `tests` that some dependency installs cannot take its place."""
