"""What a user sees first in TensorBoard."""

import pytest
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.hparams import metadata

import dg_keras as dg
from dg_keras.training.monitor import Board

LOSSES = {"a/b": 1.0, "a_b": 2.0, "..": 3.0}
ROW = {
    "step": 5,
    "lr": 0.1,
    "train": {"meta_train_loss": 0.25, "meta_test_loss": 0.5},
    "domain_loss": LOSSES,
    "val": {"domains": {"a/b": 0.75, "a_b": None}},
}


def written(folder, version=""):
    config = dg.Config(algo="mldg", unseen="sketch", seed=3)
    board = Board(folder / "tensorboard", config, "accuracy", version)
    board.add(ROW)
    events = EventMultiplexer().AddRunsFromDirectory(str(folder))
    events.Reload()
    return events


def session(events):
    content = events.PluginRunToTagToContent("hparams")["tensorboard"]
    return metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])


@pytest.mark.parametrize(
    ("tag", "values"),
    [("domain_loss", [1, 2, 3]), ("meta_loss", [0.25, 0.5]), ("domain_score", [0.75])],
)
def test_each_curve_of_a_chart_is_a_run_and_so_has_its_own_colour(tag, values, tmp_path):
    written(tmp_path)  # A resumed run writes its history again.
    events, tag = written(tmp_path), f"compared/{tag}"
    runs = [run for run, tags in events.Runs().items() if tag in tags["tensors"]]
    curves = [[e.tensor_proto.float_val[0] for e in events.Tensors(run, tag)] for run in runs]
    assert sorted(curves) == [[value] for value in values]


def test_hparams_leads_with_the_method_the_seed_and_the_unseen_domain(tmp_path):
    shown = session(written(tmp_path)).hparams
    first = [shown[name] for name in sorted(shown)[:3]]
    assert [value.string_value or value.number_value for value in first] == ["mldg", 3, "sketch"]


def test_a_run_is_not_averaged_with_the_one_that_it_replaced(tmp_path):
    assert len({session(written(tmp_path, version)).group_name for version in "ab"}) == 2
