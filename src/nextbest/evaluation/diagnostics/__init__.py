"""Findings about how a log was made, and what may be wrong with it."""
