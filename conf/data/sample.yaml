# A demonstration, recorded by scripts/record_sample.py. Results on it say nothing of real intrusions.
name: sample
labelled: sample.csv.gz
bundled: [sample.csv.gz]
