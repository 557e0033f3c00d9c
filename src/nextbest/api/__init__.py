"""The public functions, each of which composes the packages below it."""
