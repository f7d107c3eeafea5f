from dg_keras.data.readers.hdf5_features import PACS_DOMAINS as DOMAINS  # noqa: F401
