"""Where tables come from: files, frames and journals. registry.py lists them."""
