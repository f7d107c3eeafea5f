from tests.training.conftest import backbone, boxes, features, folders  # noqa: F401
