"""The run folder's format, and policies as a scorer times a sampler."""
