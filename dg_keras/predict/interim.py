"""Calls that training has yet to replace."""


class Interim:
    def announce(self, train, facts):
        pass

    def pictures(self, examples):
        return iter(())

    def calibration_sample(self, config, train, val):
        from dg_keras.metrics.detection import threshold_sample

        self._parts = train, val
        is_sampled = config.detector and config.choose_threshold == "sources"
        return threshold_sample(train, val) if is_sampled else []

    def calibrate(self, config, val, predictions):
        return {}

    def calibrated(self, config, val, predict):
        from dg_keras.training.threshold import choose_threshold

        keys, found = choose_threshold(self, config, *self._parts, lambda _: predict())
        return keys | self.calibrate(config, val, found), found

    def on_top_of(self, layer):
        from dg_keras.predict.classifier import with_backbone

        return with_backbone(self, layer)
