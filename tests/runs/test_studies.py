"""Searches, kinds of attack, peers and the experiments that come with the package."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

import tracecrf
from tracecrf.datasets.loading import load_dataset
from tracecrf.evaluation.report import report
from tracecrf.evaluation.results import Sweep
from tracecrf.models.nb import NaiveBayes


def noisy(count, seed=0):
    generator, labels = np.random.default_rng(seed), np.arange(count) % 3 == 0
    return [
        generator.choice(4, 30, p=[0.3 + 0.1 * label, 0.3 - 0.1 * label, 0.2, 0.2]) for label in labels
    ], labels


def test_the_objective_never_sees_held_out_traces():
    traces, labels = noisy(150)
    options = {"model": "nb", "ngram": 1, "groups": range(150)}
    first = tracecrf.train(traces, labels, objective="auroc", **options)
    for trace, other in zip(first.predictions["index"], noisy(150, seed=1)[0], strict=False):
        traces[trace] = other
    second = tracecrf.train(traces, labels, objective="auroc", **options)
    assert second.metrics["auroc"] != first.metrics["auroc"]
    assert second.metrics["validation"] == first.metrics["validation"]
    assert 0.5 < first.metrics["validation"]["auroc"] < 1
    plain = tracecrf.train(traces, labels, **options).metrics
    assert plain == {key: value for key, value in second.metrics.items() if key != "validation"}


@pytest.mark.parametrize("direction", ["maximize", "minimize"])
def test_a_search_finds_the_best_validation_in_either_direction(train, direction):
    traces, labels = noisy(150)
    rows = [
        f"{' '.join(map(str, trace))},{int(label)}\n" for trace, label in zip(traces, labels, strict=True)
    ]
    Path("table.csv").write_text("".join(["sequence,label\n", *rows]))
    result = train(
        *("-m", "hydra/sweeper=optuna", f"hydra.sweeper.direction={direction}", "hydra.sweeper.n_trials=4"),
        *("hydra.sweeper.sampler.seed=0", "hydra/launcher=basic", "logger=none", "hydra.sweep.dir=search"),
        *(
            "data=files",
            "data.labelled=table.csv",
            "model=nb",
            "ngram=1,5",
            "seed=range(0,1)",
            "model.alpha=interval(0.1,9.0)",
        ),
    )
    assert result.code == 0, result.err
    runs = Sweep.load(Path("search")).finished
    best = max(runs, key=lambda run: run.metrics["validation"]["average_precision"])
    found = yaml.safe_load(Path("search/optimization_results.yaml").read_text())
    assert len(runs) == 4
    assert {run.config["seed"] for run in runs} == {0}  # A range leaves out its end.
    assert found["best_params"]["ngram"] in {
        run.config["ngram"] for run in runs if run.objective == best.objective
    }
    assert found["best_value"] == pytest.approx(
        best.objective if direction == "maximize" else 1 - best.objective
    )
    assert "To resume it" in result.err
    assert "missing" not in result.out
    assert any(
        f"validation: search/{run.name}" in result.out for run in runs if run.objective == best.objective
    )


def test_an_objective_needs_intrusions_to_validate_on(train, small):
    assert "add intrusions" in train(*small, "model=stide", "data.intrusion=null", "objective=f1").err


@pytest.mark.parametrize(
    ("files", "pattern", "kinds"),
    [
        (["Web_Shell_1/a", "Web_Shell_10/a", "Hydra_2/x/a"], None, ["Hydra", "Web_Shell", "Web_Shell"]),
        (["CVE-2014-0160/a", "CVE-2014-6271/a", "loose"], None, ["CVE-2014-0160", "CVE-2014-6271", ""]),
        (["run1/a", "run2/a"], None, ["", ""]),
        (["2024-01-01/a", "2024-01-02/a"], None, ["", ""]),
        (["dos-1", "scan-1"], r"/(\w+)-\d$", ["dos", "scan"]),
    ],
)
def test_folders_or_a_pattern_name_the_kinds(write_unm, files, pattern, kinds):
    for seed, name in enumerate(files):
        write_unm(f"attack/{name}", 1, intrusive=True, seed=seed)
    data = load_dataset(
        "files", normal=write_unm("normal/web/a", 1), intrusion="attack", kind_pattern=pattern
    )
    assert data.kinds.tolist() == ["", *kinds]


def test_each_fold_leaves_out_one_kind_and_a_holdout_says_which_it_lacks(train):
    generator = np.random.default_rng(0)
    own = {"normal": "read", "shell": "execve", "dos": "fork", "rare": "kill"}
    kinds = ["normal"] * 40 + ["shell"] * 10 + ["dos"] * 10 + ["rare"]
    rows = [f"{' '.join(generator.choice(['read', 'write', own[kind]], 30))},{kind}\n" for kind in kinds]
    Path("table.csv").write_text("".join(["sequence,label\n", *rows]))
    options = {"model": "svm", "ngram": 1, "data": {"labelled": "table.csv"}}
    result = tracecrf.train(split="leave_kind_out", **options)
    attacks = result.predictions[result.predictions["label"] == 1]
    assert {(row["kind"], row["fold"]) for row in attacks} == {("dos", 0), ("rare", 1), ("shell", 2)}
    assert len(result.predictions) == 61
    known = tracecrf.train(split={"name": "cv", "folds": 2}, **options).metrics["per_kind"]
    assert result.metrics["per_kind"]["dos"]["auroc"] <= known["dos"]["auroc"] == 1

    result = train("model=nb", "data=files", "data.labelled=table.csv", "hydra.run.dir=run")
    assert json.loads(Path("run/metrics.json").read_text())["per_kind"]["rare"]["traces"] == 0
    assert "holds out no attack of the kind rare" in result.err
    assert "two kinds of attack" in train("model=nb", "split=leave_kind_out").err


def test_peers_share_our_folds_and_are_tested_against_our_models(train, small):
    models = "model=nb,peer/linear_svm,peer/neighbours"
    options = [models, "split=cv", "split.folds=2", "split.sample=30", "hydra/launcher=basic", "logger=none"]
    assert train("-m", *small[1:], *options, "hydra.sweep.dir=sweep").code == 0
    assert [run.metrics["traces"] for run in Sweep.load(Path("sweep")).finished] == [30] * 3
    assert "| linear_svm - nb | 2 | +0.0000 " in Path("sweep/report.md").read_text()
    assert "no use for alarm_budget" in train(*small, "model=peer/lstm", "alarm_budget=0.1").err


@pytest.mark.parametrize("peer", ["linear_svm", "random_forest", "lstm"])
def test_a_peer_that_needs_intrusions_says_so(peer):
    with pytest.raises(tracecrf.TracecrfError, match="needs intrusions"):
        tracecrf.train(model=f"peer/{peer}", normal_only=True)


def test_the_neighbours_may_be_fewer_than_ten():
    traces = [["read"] * count + ["close"] for count in range(1, 7)] + [["kill"], ["kill", "kill"]]
    assert tracecrf.train(traces, [0] * 6 + [1] * 2, model="peer/neighbours").metrics["auroc"] == 1


@pytest.mark.parametrize(
    ("experiment", "option", "runs"),
    [("paper", "ngram=1,2", 6), ("comparison", "seed=0", 12), ("ablation", "seed=0", 6)],
)
def test_each_experiment_plans_runs_that_differ(train, experiment, option, runs):
    result = train("-m", f"+experiment={experiment}", option, "hydra.launcher.n_jobs=0", "hydra.sweep.dir=s")
    assert "n_jobs must be" in result.err
    configs = [run.config | {"label": None} for run in Sweep.load(Path("s")).missing]
    assert len({json.dumps(config) for config in configs}) == runs


@pytest.mark.parametrize("model", ["nb", "peer/linear_svm", "peer/sliding_svm", "peer/lstm"])
def test_padding_changes_the_scores_and_not_what_is_counted(model):
    traces, labels = noisy(60)
    bare, amid = (
        tracecrf.train(traces * 2, [*labels] * 2, model=model, split={"padding": n}) for n in (0, 50)
    )
    assert (amid.metrics["padding"], "holdout-pad50" in amid.run.name) == (50, True)
    assert (
        amid.metrics["per_distinct_sequence"]["traces"]
        == bare.metrics["per_distinct_sequence"]["traces"]
        == 12
    )
    assert (amid.predictions["score"] != bare.predictions["score"]).any()
    assert amid.predictions["score"][:12] == pytest.approx(amid.predictions["score"][12:], abs=1e-6)


def test_samples_of_different_seeds_number_their_groups_alike():
    data = load_dataset("sample")
    for seed in (0, 1):
        rows = tracecrf.train(model="nb", seed=seed, split={"sample": 100}).predictions
        assert rows["group"].tolist() == [
            data.groups[data.traces.names.index(name)] for name in rows["trace"]
        ]


def test_a_row_is_not_named_by_options_that_its_model_ignores(train, small):
    options = ["model=nb,peer/linear_svm", "trainer.max_epochs=3", "logger=none", "hydra/launcher=basic"]
    result = train("-m", *small[1:], *options)
    assert (result.code, "max_epochs" in result.out) == (0, False)


def test_labelled_calls_are_measured_against_the_spans_and_alerts():
    generator = np.random.default_rng(0)
    normal = [list(generator.choice(["read", "write"], 40)) for _ in range(60)]
    traces = tracecrf.Traces.from_calls(
        normal[:40] + [[*each[:20], *["kill"] * 8, *each[20:]] for each in normal[40:]]
    )
    tags = np.int8(traces.calls == traces.vocabulary.index("kill"))
    traces = replace(traces, tags=tags, times=np.arange(len(tags)) / 2)
    result = tracecrf.train(traces, [0] * 40 + [1] * 20, model="nb", ngram=1)
    tested = traces.take(result.predictions["index"])
    spans = [span for found in result.detector.scan(tested) for span in found["spans"]]
    flagged = sum(span["last_call"] - span["first_call"] + 1 for span in spans)
    expected = {"calls": len(tested.calls), "precision": 32 / flagged, "recall": 1, "f1": 64 / (32 + flagged)}
    assert result.metrics["per_call"] == pytest.approx(expected)
    delay = result.metrics["delay"]
    assert (delay["traces"], delay["alerted"], delay["median_seconds"]) == (4, 4, delay["median_calls"] / 2)
    assert delay["median_calls"] < 8
    amid = tracecrf.train(traces, [0] * 40 + [1] * 20, model="nb", ngram=1, split={"padding": 10}).metrics
    assert (amid["per_call"]["calls"], amid["per_call"]["recall"]) == (len(tested.calls) + 120, 1)


def test_a_model_that_names_kinds_gets_their_metrics_and_a_confusion_matrix(monkeypatch):
    def likeliest_kinds(model, traces):
        return ["shell" if "execve" in calls else "dos" for calls in traces]

    monkeypatch.setattr(NaiveBayes, "likeliest_kinds", likeliest_kinds)
    own = {"": ["read"] * 12, "shell": ["execve"] * 3 + ["kill"], "dos": ["fork"] * 4}
    kinds = [kind for kind, calls in own.items() for _ in calls]
    traces = [[call] * length for calls in own.values() for length, call in enumerate(calls, 1)]
    options = {"model": "nb", "split": {"name": "cv", "folds": 2}, "output": "run"}
    found = tracecrf.train(traces, [bool(kind) for kind in kinds], kinds=kinds, **options).metrics["kinds"]
    assert (found["accuracy"], found["macro_f1"]) == pytest.approx((7 / 8, (6 / 7 + 8 / 9) / 2))
    report(Path("run"))
    assert "| 1. dos | 4 | 0 |\n| 2. shell | 1 | 3 |" in Path("run/report.md").read_text()
