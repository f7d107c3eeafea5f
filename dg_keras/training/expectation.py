"""What a run should score somewhere new: its folds, and their scores in results.json."""

from collections.abc import Mapping
from typing import Any

from dg_keras.data.prediction import Prediction
from dg_keras.runs.results import LEFT_OUT, led_by
from dg_keras.training.folds import Fold, source_folds
from dg_keras.training.plan import Plan


def folds_of(plan: Plan) -> list[Fold]:
    """Give a plan's folds. A head on fixed features affords more than any other network."""
    most_folds, most_scored = (5, 20_000) if plan.takes_features else (3, 600)
    return source_folds(
        plan.dataset, plan.splits, plan.earlier, most_folds=most_folds, most_scored=most_scored
    )


def store_left_out(
    plan: Plan, found: Mapping[str, Prediction], metric: str, threshold: float
) -> dict[str, Any]:
    """Write the left-out images' predictions and scores, and give `left_out_sources`.

    Args:
        found: by name, each prediction of the model that left the image's domain out.
        metric: the one that leads the run's results.
    """
    folds = folds_of(plan)
    examples = [example for fold in folds for example in fold.scored]
    found = {example.name: found[example.name] for example in examples}
    split = plan.task.store_split(plan.folder, LEFT_OUT, plan.dataset, examples, found, threshold)
    scores = led_by(metric, {LEFT_OUT: split})["splits"][LEFT_OUT]
    return {
        "mean": scores["mean"],
        "worst": scores["worst"],
        "domains": {name: domain["value"] for name, domain in scores["domains"].items()},
        "folds": [list(fold.domains) for fold in folds],
        "scores": scores,
    }
