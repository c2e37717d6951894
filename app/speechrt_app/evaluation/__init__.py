"""`speechrt eval`, which says a list of utterances, transcribes the audio, and reports the errors."""

DEFAULT_RECOGNIZER = "openai/whisper-small"
