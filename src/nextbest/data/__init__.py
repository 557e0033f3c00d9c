"""From a table of cells to a `Log`: typed rows in whole episodes, with their columns' roles."""
