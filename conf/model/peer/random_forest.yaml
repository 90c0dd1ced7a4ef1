# On tf-idf of 1- to 3-grams, whatever ngram is.
name: random_forest
peer:
  _target_: tracecrf.runs.peers.on_tfidf
  longest: 3
  classifier:
    _target_: sklearn.ensemble.RandomForestClassifier
    class_weight: balanced
    min_samples_leaf: null  # searched, unless it is set
  search:
    min_samples_leaf: [1, 3]
