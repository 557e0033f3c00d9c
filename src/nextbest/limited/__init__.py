"""Learning and judging under costs and limits."""
