"""`blend`: take the baseline off, and mix several models of what actions change."""
