"""A policy in service: the live folder, the gate, and `promote`, `retrain` and `monitor`."""
