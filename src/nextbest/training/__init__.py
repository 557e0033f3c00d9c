"""What a learner is given and gives back, and the compiled loop that trains on a log."""
