"""The run folder: its settings, policy, checkpoints and metrics."""
