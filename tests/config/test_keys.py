import re

import pytest

from dg_keras.config.keys import Config
from dg_keras.errors import UserError
from dg_keras.tasks import task_named
from dg_keras.training.request import Request, resolve


def with_default(**given):
    return Request.read(Config(**given)).resolved(task_named("classification"))


def resolved(tmp_path, text, **given):
    (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return with_default(preset=tmp_path / "mine.yaml", **given)


def test_flags_beat_the_file_which_beats_the_datas_preset(tmp_path):
    config = resolved(tmp_path, "lr: 1e-2\nseed: 3\nmldg: {beta: 2}", seed=4)
    assert (config.seed, config.lr, config.backbone) == (4, 0.01, "dinov2_small")
    assert {"alpha", "beta"} <= config.settings["mldg"].keys()


def test_a_length_replaces_the_presets_however_that_gave_it():
    config = resolve(Config(preset="detection", epochs=1))
    assert (config.steps, config.epochs, config.min_steps) == (None, 1, None)
    assert resolve(Config(preset="pacs", epochs=2)).steps is None


def test_a_backbone_brings_its_own_settings_but_flags_still_win():
    config = with_default(backbone="small_cnn", image_size=96)
    assert (config.freeze, config.image_size) == ("none", 96)


def test_fine_tuning_does_not_keep_the_heads_recipe():
    frozen, tuned = (with_default(freeze=flag) for flag in (True, False))
    assert (frozen.freeze, tuned.freeze) == ("all", "none")
    assert tuned.lr < frozen.lr / 50


def test_a_flag_beats_a_bare_setting_in_the_file(tmp_path):
    settings = resolved(tmp_path, "alpha: 0.1", mldg={"alpha": 0.7}).settings
    assert (settings["mldg"]["alpha"], settings.get("alpha")) == (0.7, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    text = "unseen: Liège, b\r\nmldg:\r\n\tbeta: 7\r\n".encode(encoding)
    assert resolved(tmp_path, text).unseen == ("Liège", "b")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lr: fast", "lr cannot be 'fast'"),
        ("lr: .nan", "lr cannot be nan"),
        ("augment: [spin]", "'crop', 'scale'"),
        ("steps: 1\nepochs: 1", "not both"),
        ("- a list", "key: value"),
        ("lr: [", "not plain YAML"),
        ("lr: !!python/object/apply:os.getcwd []", "not plain YAML"),
        ("lr: " + "[" * 50, "levels"),
        ("a: &a [1]\nb: [" + "*a, " * 30 + "]", "aliases"),
        ("preset: mine.yaml", "circle"),
        ("preset: pacs_autors", "Did you mean 'pacs_authors'"),
        ("when: {colour: {red: {}}}", "`when` must name a config key"),
        ("format: 9", "Upgrade"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        resolved(tmp_path, text)


def test_every_key_describes_itself():
    assert [key for key, field in Config.model_fields.items() if not field.description] == []


def test_keys_take_the_text_of_a_flag():
    config = Config(image_size="224", freeze="3", split_rule="1", cache_prefix="true", hidden="8,4")
    found = (config.image_size, config.freeze, config.split_rule, config.cache_prefix)
    assert repr(found) == "(224, 3, 1, True)" and config.hidden == (8, 4)
    assert Config(image_size="auto").image_size == "auto"
