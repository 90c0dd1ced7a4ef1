tensorboard:
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  save_dir: null  # the run's folder
  name: ""
  version: ""
  default_hp_metric: false
  filename_suffix: null  # the run's own
  flush_secs: 10
