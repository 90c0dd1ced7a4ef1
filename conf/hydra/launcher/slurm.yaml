# One Slurm job per run. Add your site's settings, as in hydra.launcher.partition=NAME.
defaults:
  - submitit_slurm

name: tracecrf
timeout_min: 60
cpus_per_task: 4
mem_gb: 8
gpus_per_node: null
array_parallelism: 24
max_num_timeout: 3  # how often a job that runs out of time goes back in the queue, to resume
