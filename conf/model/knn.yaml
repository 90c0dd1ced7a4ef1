# Liao and Vemuri's nearest neighbours, from normal traces alone. It counts single calls, whatever ngram is.
name: knn
neighbours: 10
