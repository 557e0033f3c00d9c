"""Least-squares policy iteration. nextbest/lspi.py names the part of it that is public."""
