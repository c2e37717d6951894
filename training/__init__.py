"""The recipe that trains `mini`. docs/mini.md describes it."""
