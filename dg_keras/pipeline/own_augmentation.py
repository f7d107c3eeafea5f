from dg_keras.pipeline.training_batches import digest_of_outputs, takes_boxes, with_own_augmentation  # noqa: F401
