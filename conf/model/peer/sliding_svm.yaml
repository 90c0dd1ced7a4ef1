# The linear SVM on sliding windows of three widths, averaged; a trace's worst place counts.
name: sliding_svm
peer:
  _target_: tracecrf.runs.peers.on_sliding_windows
  widths: [96, 192, 384]
  stride: 24
  windows_per_trace: 8  # to train on, for each width
  longest: 3
  classifier:
    _target_: sklearn.svm.LinearSVC
    C: 1.0
