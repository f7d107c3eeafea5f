import dg_keras.backend.optimizers  # noqa: F401
