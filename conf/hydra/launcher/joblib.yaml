# Another name for local. Joblib's own pool ends all its workers when one of them is killed.
defaults:
  - local
