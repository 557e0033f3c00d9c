"""A policy as it is served: a model that scores, and a sampler that selects."""
