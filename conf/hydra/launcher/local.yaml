# Worker processes on this machine. A job that is killed is tried again, and stops no other.
_target_: hydra_plugins.tracecrf_launchers.local.LocalLauncher
n_jobs: -1  # one per core, with 2 GB of memory for each
