name: stide
frame: 128  # calls in the locality frame
spread_frames: 4  # the score is at least what this many frames would hold at the process's overall rate
