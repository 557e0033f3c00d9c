"""Warnings about columns that spoil a policy quietly, and about a rule that never varied."""
