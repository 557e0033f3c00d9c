"""Supervised models that the learners, the verdict and the warnings share."""
