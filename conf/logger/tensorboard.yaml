tensorboard:
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  save_dir: null  # the fit's folder
  name: ""
  version: ""
  default_hp_metric: false
