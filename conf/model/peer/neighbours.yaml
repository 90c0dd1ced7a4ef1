# scikit-learn's ten nearest normal traces. It has no threshold, so only its ranking counts.
name: neighbours
peer:
  _target_: tracecrf.runs.peers.nearest_neighbours
