"""Table 2 of Cha and Kang's paper."""

from tracecrf.evaluation.results import Run

_ACCURACY = {
    "crf": (98.69, 99.76, 99.81, 99.87, 99.91, 99.99, 99.99, 99.99),
    "nb": (98.69, 99.24, 99.06, 99.18, 99.24, 99.32, 99.40, 99.52),
    "svm": (99.98, 99.99),
}
_FALSE_POSITIVES = {
    "crf": (0.0,) * 8,
    "nb": (0.92, 0.04, 0.69, 0.68, 0.65, 0.63, 0.59, 0.47),
    "svm": (0.01, 0.0),
}
_PROTOCOL = {"data": "unm_stide", "split": "paper", "traces": 13_831}


def paper_figures(run: Run) -> dict[str, float]:
    """The paper's rates in percent, if it has this run's model and n, and the run followed its protocol."""
    follows = not run.metrics.get("padding") and all(
        run.metrics[key] == each for key, each in _PROTOCOL.items()
    )
    if not follows or (ngram := run.config["ngram"]) > len(_ACCURACY.get(run.model, ())):
        return {}
    return {
        "accuracy": _ACCURACY[run.model][ngram - 1],
        "false_positive_rate": _FALSE_POSITIVES[run.model][ngram - 1],
    }
