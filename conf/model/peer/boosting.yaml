# On tf-idf of the commonest 1- to 3-grams, whatever ngram is.
name: boosting
peer:
  _target_: tracecrf.runs.peers.on_tfidf
  commonest: 1000
  longest: 3
  classifier:
    _target_: sklearn.ensemble.HistGradientBoostingClassifier
    learning_rate: null  # searched, unless it is set
  search:
    learning_rate: [0.1, 0.3]
