early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: val/loss
  mode: min
  patience: 5
  min_delta: 0.001
