"""Trains a detector; the same as `tracecrf train`. See `python train.py --help`."""

import sys

from tracecrf.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
