from dg_keras.training.selection import choose_threshold  # noqa: F401
