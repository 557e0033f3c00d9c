"""The kinds of action: labels, amounts, items and slates. Each says how it is read and shown."""
