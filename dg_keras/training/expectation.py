"""What a run should score somewhere new: its folds, and their scores in results.json."""

from collections.abc import Mapping
from typing import Any

from dg_keras.data.dataset import classes_of
from dg_keras.data.prediction import Prediction
from dg_keras.predict.domain_scales import DomainScales
from dg_keras.runs.results import LEFT_OUT, led_by
from dg_keras.tasks.task import Thresholds
from dg_keras.training.folds import Fold, shared_classes, source_folds
from dg_keras.training.plan import Plan


def folds_of(plan: Plan) -> list[Fold]:
    """Give a plan's folds. A head on fixed features affords more than any other network."""
    if plan.takes_features:
        most_folds, most_scored = 5, 20_000
    else:
        most_folds, most_scored = 3, 400 if plan.config.detector else 3_000
    return source_folds(
        plan.dataset, plan.splits, plan.earlier, most_folds=most_folds, most_scored=most_scored
    )


def store_left_out(
    plan: Plan, found: Mapping[str, Prediction], metric: str, threshold: Thresholds
) -> dict[str, Any]:
    """Write the left-out images' predictions and scores, and give `left_out_sources`.

    Args:
        found: by name, each prediction of the model that left the image's domain out.
        metric: the one that leads the run's results.
        threshold: what a detector's boxes are counted by.
    """
    folds = folds_of(plan)
    examples = [example for fold in folds for example in fold.scored]
    found = {example.name: found[example.name] for example in examples}
    split = plan.task.store_split(plan.folder, LEFT_OUT, plan.dataset, examples, found, threshold)
    no_sources = plan.recorded.model_copy(update={"source_domains": []})
    split = DomainScales(plan.config, no_sources).added_to(split, examples, found)
    scores = led_by(metric, {LEFT_OUT: split})["splits"][LEFT_OUT]
    return {
        "mean": scores["mean"],
        "worst": scores["worst"],
        "domains": {name: domain["value"] for name, domain in scores["domains"].items()},
        "folds": [list(fold.domains) for fold in folds],
        "least_share": min(len(fold.train) for fold in folds) / len(plan.splits.parts["train"]),
        "unshared_classes": sorted(set(classes_of(examples)) - set(shared_classes(folds))),
        "scores": scores,
    }


def forget_left_out(plan: Plan) -> None:
    """Delete the files that `store_left_out` wrote for an earlier model of the run."""
    for folder in (plan.folder.predictions, plan.folder.image_scores):
        (folder / f"{LEFT_OUT}.csv").unlink(missing_ok=True)
