"""`make test-gpu`: everything that has to run on a GPU, in phases that each fit a short visit to a bare machine."""
