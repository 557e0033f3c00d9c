"""What tests and benchmarks share: real services on loopback, and ways to strain them."""
