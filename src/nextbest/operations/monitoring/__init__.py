"""What `monitor` looks for in a journal: drift, changed rewards, and an experiment's arms."""
