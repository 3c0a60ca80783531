"""What the tests and benchmarks of the experimental series in vm/patches/ share."""
