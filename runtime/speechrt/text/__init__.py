"""From written text to segments that a model can speak."""
