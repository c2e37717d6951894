"""The layers that several model families share."""
