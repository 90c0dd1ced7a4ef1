# @package _global_
defaults:
  - override /model/pooling: tfidf

label: tfidf_alone
