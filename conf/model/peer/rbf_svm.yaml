# On tf-idf of 1- to 3-grams, whatever ngram is.
name: rbf_svm
peer:
  _target_: tracecrf.runs.peers.on_tfidf
  longest: 3
  classifier:
    _target_: sklearn.svm.SVC
    C: null  # searched, unless it is set
    gamma: 1.0
    class_weight: balanced
  search:
    C: [10, 1, 100]
