"""Named rules that judge each call by what its own workload normally does, and the profile they learn."""
