"""The VoxCPM2 family."""
