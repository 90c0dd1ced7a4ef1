"""Launchers under which a job that is killed stops no other. Hydra takes them from this package alone."""
