"""Reading, writing, resampling and analysing audio."""
