"""From a failing test to a stand-alone C program. See docs/export.md."""
