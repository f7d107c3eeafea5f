"""Each task's settings, metrics, rows and networks. Importing this needs no TensorFlow."""

from dg_keras.tasks.classification import Classification
from dg_keras.tasks.detection import Detection
from dg_keras.tasks.task import Task

TASKS: dict[str, Task] = {task.name: task for task in (Classification(), Detection())}


def task_named(name: str) -> Task:
    return TASKS[name]
