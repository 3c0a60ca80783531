"""Verdicts that take several runs: on a patch, on a series, on a range of commits."""
