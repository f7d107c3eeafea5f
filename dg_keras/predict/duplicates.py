from dg_keras.predict.given_images import without_copies

__all__ = ["without_copies"]
