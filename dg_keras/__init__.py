"""Domain generalisation for image classifiers and object detectors, in Keras 3.

`__init__.pyi` lists the public names. Each is imported on first use, so that reading data or
writing a report does not wait for TensorFlow.
"""

from importlib import metadata
from typing import Any

import lazy_loader

from dg_keras import keras_registry
from dg_keras.backend.startup import choose_kernels, require_tensorflow

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_FOR_ANY_BACKEND = {"Config", "DomainDataset", "Example", "Run", "UserError", "check", "combine"}
_FOR_ANY_BACKEND |= {"label", "load_dataset", "load_model", "load_run", "report", "sweep"}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return metadata.version("dg-keras")
    if name not in __all__ or name in _FOR_ANY_BACKEND:
        return _import_name(name)
    require_tensorflow()
    value = _import_name(name)
    keras_registry.register_all()
    return value


choose_kernels()
keras_registry.register_when_keras_is_imported()
