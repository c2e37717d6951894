"""`speechrt batch`, which writes many utterances or chapters to audio files."""
