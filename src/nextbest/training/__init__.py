"""The training loops, checkpoints, and the run folder that they fill."""
