"""VoxCPM2 checkpoints."""
