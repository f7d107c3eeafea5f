from dg_keras.predict.detector import TiledPredictor, detect_in_tiles, without_the_faintest

__all__ = ["TiledPredictor", "detect_in_tiles", "without_the_faintest"]
