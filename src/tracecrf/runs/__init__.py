"""The Hydra entry point: jobs, sweeps and their outputs."""
