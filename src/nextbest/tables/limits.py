"""Limits on input, well above real use. docs/sources.md states them."""

MOST_COLUMNS = 10_000
MOST_ACTIONS = 5_000  # without --action-features
MOST_SHOWN = 100  # items in a slate
MOST_CELL_BYTES = 1_000_000
MOST_LINE_BYTES = 16_000_000
MOST_NESTING = 16

MOST_EXACT = 2**53  # from here on, a float no longer holds every integer
