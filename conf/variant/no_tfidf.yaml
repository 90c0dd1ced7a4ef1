# @package _global_
label: no_tfidf
model:
  pooling:
    tfidf:
      weight: 0
