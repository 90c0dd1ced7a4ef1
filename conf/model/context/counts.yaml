# Support vector machines on counts of short n-grams: in a sliding span, and in the whole process.
name: counts
_target_: tracecrf.models.tagger.counts.Counts
span: 384  # calls
longest: 3  # n-gram, if ngram allows
span_C: 8.0  # the cost of errors in the spans of one trace
process_C: 4.0
landmarks: 4096  # training traces that a process is compared with, at most
