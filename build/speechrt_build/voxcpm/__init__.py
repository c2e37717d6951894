"""VoxCPM2."""
