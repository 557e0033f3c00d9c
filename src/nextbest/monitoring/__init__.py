"""Watching a served policy through its journal."""
