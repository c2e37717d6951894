"""CosyVoice's last stage, in which HiFT turns the mel spectrogram into audio."""
