"""Each task's settings, metrics, rows and networks. Importing this needs no TensorFlow."""

from dg_keras.config.keys import Config
from dg_keras.tasks.classification import Classification
from dg_keras.tasks.detection import Detection
from dg_keras.tasks.task import Task

TASKS: dict[str, Task] = {task.name: task for task in (Classification(), Detection())}


def task_named(name: str, config: Config | None = None) -> Task:
    """Look up a task. To score points, it needs the config of their run."""
    return TASKS[name].configured(config) if config else TASKS[name]
