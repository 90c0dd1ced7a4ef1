"""Trains a detector; the same as `tracecrf train`. See `python train.py --help`."""

import sys

from tracecrf.training.main import main

if __name__ == "__main__":
    main(sys.argv[1:])
