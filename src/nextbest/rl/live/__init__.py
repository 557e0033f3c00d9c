"""Learning and playing in a Gymnasium environment."""
