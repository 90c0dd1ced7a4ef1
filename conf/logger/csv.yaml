csv:
  _target_: pytorch_lightning.loggers.CSVLogger
  save_dir: null  # the fit's folder
  name: csv
