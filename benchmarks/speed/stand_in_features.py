"""Fill the benchmark's own cache with random features of PACS.

The real ones are slow to compute, and the time of a step does not depend on them.
"""

import os
import tempfile
from unittest import mock

import numpy as np

import dg_keras as dg
from benchmarks.speed import sizes

WIDTHS = {"pacs": 384, "pacs_authors": 512}


def main() -> None:
    # Without an engine they go where the first release, too, looks for them.
    os.environ |= {"DG_KERAS_CACHE": str(sizes.CACHE), "DG_KERAS_OPENVINO": "0"}
    random = np.random.default_rng(0)
    for preset, width in WIDTHS.items():

        def rows(_: object, sources: list, width: int = width) -> object:
            return iter(random.random((len(sources), width), np.float32) / 4)

        faked = mock.patch("dg_keras.cache.features.FrozenBackbone.rows", rows)
        with faked, tempfile.TemporaryDirectory() as out:
            fold = {"dataset": "pacs", "unseen": sizes.UNSEEN}
            dg.train({"preset": preset, **fold, "steps": 1, "export": False, "out": out})


if __name__ == "__main__":
    main()
