"""Following logs, judging calls as they come, and where alerts go."""
