name: svm
C: 1.0  # the cost of the squared hinge loss
