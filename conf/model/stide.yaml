name: stide
frame: 128  # calls in the locality frame
