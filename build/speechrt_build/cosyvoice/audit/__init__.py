"""The audits that choose which parts of a checkpoint's networks may run in lower precision."""
