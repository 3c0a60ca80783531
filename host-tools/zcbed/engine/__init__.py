"""The one way from a plan to results, on any number of guests and machines."""
