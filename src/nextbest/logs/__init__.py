"""From a table to a Log: column roles, episodes, endings, available actions and checks."""
