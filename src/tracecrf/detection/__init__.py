"""The saved detector, its spans, and per-process state."""
