"""One model of a run, and the files and text made from it."""
