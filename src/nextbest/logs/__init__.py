"""From a table to a Log: column roles, episodes, endings and checks."""
