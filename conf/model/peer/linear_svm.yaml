# On tf-idf of 1- to 3-grams, whatever ngram is.
name: linear_svm
peer:
  _target_: tracecrf.runs.peers.on_tfidf
  longest: 3
  classifier:
    _target_: sklearn.svm.LinearSVC
    C: null  # searched, unless it is set
    dual: false
  search:
    C: [10, 1, 100]
