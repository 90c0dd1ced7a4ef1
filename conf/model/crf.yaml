name: crf
