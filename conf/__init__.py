"""Hydra configuration, installed as `tracecrf.conf`."""
