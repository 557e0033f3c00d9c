"""The parts of learning in a Gymnasium environment."""
