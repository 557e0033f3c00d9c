"""Pure functions on arrays: targets, losses, returns."""
