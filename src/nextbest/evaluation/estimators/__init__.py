"""Estimators of a policy's value. Each reads one table of decisions; registry.py lists them."""
