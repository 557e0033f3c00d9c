"""Outcomes that a log has not seen: which are still to come, and who stands in for the rest."""
