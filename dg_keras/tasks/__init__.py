"""All that differs between classification and detection. Importing this needs no TensorFlow."""

from dg_keras.tasks.classification import Classification
from dg_keras.tasks.detection import Detection
from dg_keras.tasks.task import Task

TASKS: dict[str, Task] = {task.name: task for task in (Classification(), Detection())}


def task_named(name: str) -> Task:
    """For a data set's `task`, or the one that a run recorded."""
    return TASKS[name]


def task_scored_by(metric: str) -> Task:
    """For stored results, which name their metric and not their task."""
    return TASKS[Detection.name if metric.startswith("detection_") else Classification.name]
