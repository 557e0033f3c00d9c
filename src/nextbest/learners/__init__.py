"""From a Log to a fitted model: the learners that need no JAX, and `auto`, which picks one."""
