"""Reading, resampling and analysing audio."""
