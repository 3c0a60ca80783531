"""Kernels by topologies, spread over workers. See docs/ci.md."""
