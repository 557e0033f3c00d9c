"""A service's journal: its stored format, and how it is read as a log."""
