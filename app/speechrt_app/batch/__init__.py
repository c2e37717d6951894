"""`speechrt batch`: many utterances or chapters to files."""
