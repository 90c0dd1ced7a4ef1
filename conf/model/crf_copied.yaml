# The plain reading of the paper: every position takes the label of its trace.
name: crf_copied
