"""One module for each family of learners."""
