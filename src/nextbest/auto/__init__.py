"""`auto`: race a few learners on an inner split, and refit the winner."""
