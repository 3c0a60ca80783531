"""Mechanical mutation. docs/mutation.md describes it."""
