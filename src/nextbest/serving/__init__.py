"""The HTTP service: it decides, journals, and takes up new runs while it works."""
