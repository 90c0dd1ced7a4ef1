"""Following logs and tracers, and where alerts go."""
