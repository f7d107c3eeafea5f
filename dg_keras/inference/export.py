"""The SavedModel: encoded images in, answers out, with no need of dg_keras."""

import json
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from dg_keras.files import atomic
from dg_keras.pipeline.decoding import in_eight_bits
from dg_keras.runs.recorded import Recorded
from dg_keras.tasks.serving import Predictor, for_each_image
from dg_keras.tensors import Tensor

Serve = Callable[[Tensor], dict[str, Tensor]]


def export(predictor: Predictor, target: Path, recorded: Recorded | None = None) -> None:
    """Write it, to show 16-bit PNGs by the bands and the range that the run has `recorded`."""
    serve, spec = predictor.signature()
    if spec.dtype == tf.string and any(choice := png_choice(recorded)):
        serve = _showing(serve, *choice)
    module = tf.Module()
    module.weights = [variable.value for variable in predictor.network.variables]
    module.serve = tf.function(serve, [spec], autograph=False)
    with atomic(target) as path:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, str(path), module.serve.get_concrete_function(), options)
        (path / "assets.extra").mkdir()
        (path / "assets.extra" / "classes.json").write_text(json.dumps(predictor.classes))


def png_choice(recorded: Recorded | None) -> tuple[dict[int, list[int]], list[float]]:
    """The bands, by how many a file has, and the range of values that apply to a 16-bit PNG."""
    if recorded is None:
        return {}, []
    by_count = (recorded.bands_by_count or {}).items()
    bands = {count: chosen for count, chosen in by_count if max(chosen) <= count <= 3}
    return bands, (recorded.ranges_by_type or {}).get("uint16", [])


def _showing(serve: Serve, bands: dict[int, list[int]], value_range: list[float]) -> Serve:
    def serve_shown(image_bytes: Tensor) -> dict[str, Tensor]:
        with tf.device("CPU"):  # A GPU holds no strings.
            shown = for_each_image(
                lambda encoded: in_eight_bits(encoded, bands, value_range),
                image_bytes,
                fn_output_signature=tf.string,
            )
        return serve(shown)

    return serve_shown
