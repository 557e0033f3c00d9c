"""What an action is: a label, amounts, an item or a slate. Each kind reads and shows its own."""
