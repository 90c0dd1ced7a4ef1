# One Slurm job per run. Add your site's settings, as in hydra.launcher.partition=NAME.
defaults:
  - submitit_slurm

name: tracecrf
timeout_min: 60
cpus_per_task: 4
mem_gb: 8
gpus_per_node: null
array_parallelism: 24
