from tests.training.conftest import backbone, boxes, folders  # noqa: F401
