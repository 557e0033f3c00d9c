"""The learners of reinforcement learning that also run live: JAX networks and LSPI."""
