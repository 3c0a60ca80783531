"""What zerocopy costs. See docs/costs.md."""
