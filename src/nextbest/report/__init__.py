"""The HTML report, for whoever signs a policy off."""
