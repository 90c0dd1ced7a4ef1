# A linear model on sublinear tf-idf of short n-grams.
tfidf:
  _target_: tracecrf.models.tagger.poolings.TfIdf
  weight: 2.25
  longest: 3
  scale: 15.0  # of the weights, and so of their learning rate
  dropout: 0.15  # of a frame's n-grams
