"""A table of cells from any source, and the one way that each cell is read."""
