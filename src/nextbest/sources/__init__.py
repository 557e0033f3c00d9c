"""Where tables come from: files, frames, databases and journals. registry.py lists them."""
