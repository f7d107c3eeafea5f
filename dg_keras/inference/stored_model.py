"""A finished run's model, from its folder."""

from pathlib import Path

from dg_keras.backend.devices import prepare_for_inference
from dg_keras.errors import UserError
from dg_keras.inference.frozen_backbone import FrozenBackbone
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.network import Network, load_keras_file
from dg_keras.runs.run_folder import RunFolder
from dg_keras.settings import user_code
from dg_keras.tasks import task_named
from dg_keras.tasks.serving import Predictor


def stored_network(folder: RunFolder, code: Path | None = None) -> Network:
    """`code` defines a user's network, in place of the run's own copy of that file."""
    prepare_for_inference()
    recorded = folder.read_config()[1]
    if not folder.model.exists() and recorded.combination:
        raise UserError(
            "A sweep keeps only the scores of its combinations. For this one's model: "
            f"dg-keras combine {folder.path} --out DIR"
        )
    if name := task_named(recorded.task).stored_code(folder):
        own = f"{code}:{user_code.name_in(name)}" if code else name
        user_code.load(own, "detector", callable)  # It registers itself with Keras.
    try:
        return load_keras_file(folder.model)
    except UserError as error:
        mend = " Or repeat the run's train command, which writes it again from the checkpoint."
        raise UserError(f"{error}{mend if folder.last_step else ''}") from None


def open_model(folder: RunFolder) -> tuple[Predictor, FrozenBackbone | None]:
    """The selected network as it is stored, and its frozen backbone if it has one."""
    config, recorded = folder.read_config()
    models = task_named(recorded.task).models
    predictor = models.predictor(config, stored_network(folder), recorded.classes)
    predictor = predictor.computed_by(Engine.nearest("float32"))
    if recorded.inputs == "features" or not predictor.feature_width:
        return predictor, None
    name = str(folder.own_backbone or config.backbone)
    backbone = FrozenBackbone(name, predictor.image_size, engine=Engine.named(recorded.engine))
    if backbone.spec.checksum != recorded.checksums["backbone"]:
        raise UserError(f"The weights of {name} are not those that this run trained on.")
    return predictor, backbone
