"""CosyVoice's third stage, in which flow matching turns speech tokens into a mel spectrogram."""
