early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: val/loss
  mode: min
  patience: 3
  min_delta: 0.001
  check_on_train_epoch_end: false  # after each validation, which an epoch that is cut short may not have
