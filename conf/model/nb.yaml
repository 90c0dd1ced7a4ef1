name: nb
alpha: 1.0  # added to every count
