"""The versioned files and folders that speechrt stores."""
