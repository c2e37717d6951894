"""Engines for VoxCPM2."""
