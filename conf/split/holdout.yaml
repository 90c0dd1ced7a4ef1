# A fifth of each class is held out, in whole groups.
name: holdout
