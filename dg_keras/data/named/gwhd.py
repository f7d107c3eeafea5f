from dg_keras.data.named.wilds import WILDS_FOLDER, ZENODO_FOLDER  # noqa: F401
