"""The journal of decisions and outcomes: its format, its writing, and its reading as a log."""
