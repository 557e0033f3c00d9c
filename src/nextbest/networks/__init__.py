"""Equinox modules, their optimiser and their ONNX export."""
