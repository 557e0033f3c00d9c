"""Target policies: runs, simple rules and users' functions, in the terms of one log."""
