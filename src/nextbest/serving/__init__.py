"""The HTTP service: its routes, and the scoring and commits that requests share."""
