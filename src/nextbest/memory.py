"""The one memory budget, in cells: rows times columns, of about 8 bytes each.

A step holds a few copies of its cells, so that with these a command stays under 1 GB.
"""

PART = 8_000_000  # of a log, which is cut into parts that are read one at a time
BLOCK = 2 * PART  # of encoded states, which take 4 bytes a cell
SAMPLE = 6_000_000  # that a model of the verdict is fitted on
SMALL_SAMPLE = SAMPLE // 3  # where the work for each cell is heavy, as with a tree for each action
BATCH = 4_000_000  # that one step of a pass over all rows works on
SMALL_BATCH = BATCH // 4  # where cells are Python objects, or have many temporary arrays
