"""Which methods a sweep takes, what they search, and what they leave to earlier users and runs."""

import inspect

import pytest
import yaml

import dg_keras as dg
from dg_keras.config import namespaces
from dg_keras.config.namespaces import ALGORITHMS
from dg_keras.runs import continuation
from dg_keras.study.design import suitable_methods
from dg_keras.study.planner import plan_sweep
from dg_keras.study.runner import Runner
from dg_keras.training.building import build_algorithm
from dg_keras.training.plan import make_plan
from dg_keras.training.request import resolve
from tests.algorithms.toys import Line, conv_classifier
from tests.study.test_planning import SHELF, planned
from tests.training.samples import ON_DETECTORS, write_boxes, write_features

ON_FEATURES = {"coral", "dmtae", "dsn", "mmd", "dann", "cdann", "miro"}
OWN = """
import dg_keras as dg

class MMD(dg.ERM):
    def __init__(self, network, num_domains, gamma=1.0):
        super().__init__(network, num_domains)

class VREx(dg.IRM):
    pass
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return {"dataset": write_features(tmp_path_factory.mktemp("features")), "unseen": "sketch"}


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


def methods(config, **asked):
    return [run.method for run in planned(config, **{"algos": "all", "seeds": 1, **asked})]


def stored_as_released(config, dropped=(), **changed):
    """The plan of a run that has begun, with its method's settings as they were then stored."""
    plan = make_plan(config, SHELF)
    plan.folder.path.mkdir(parents=True)
    plan.folder.write_config(plan.config, plan.recorded)
    stored = yaml.safe_load(plan.folder.config_file.read_text())
    stored["format"] = 1
    del stored["recorded"]["given"]
    section = stored["settings"][plan.config.algo_name]
    section.update(changed)
    for key in dropped:
        del section[key]
    plan.folder.config_file.write_text(yaml.safe_dump(stored))
    plan.folder.results_file.write_text("{}")


def goes_on(config):
    plan = make_plan(config, SHELF)
    return continuation.is_finished(plan.folder, plan.config, plan.recorded)


def test_all_leaves_out_what_the_recipe_rules_out(base):
    assert methods(base) == list(ALGORITHMS)
    assert set(ALGORITHMS) - set(methods({**base, "hidden": []})) == ON_FEATURES
    frozen = {"dataset": "shapes_boxes", "unseen": "sketch", "preset": "detection_frozen"}
    assert set(ON_DETECTORS) - set(methods(frozen)) == {"miro"}
    assert set(methods({**frozen, "backbone": "resnet18"})) == set(ON_DETECTORS) - ON_FEATURES


def test_all_leaves_out_miro_for_a_stored_yolov8():
    config = dg.Config(detector="yolov8", detector_weights="mine.keras")
    found = suitable_methods(config, SHELF.dataset(dg.Config(dataset="shapes_boxes")))
    assert set(ON_DETECTORS) - set(found) == {"miro"}


@pytest.mark.parametrize(
    ("keys", "warns"),
    [({}, True), ({"anneal_steps": 4}, False), ({"penalty": 1}, False)],
)
def test_a_penalty_that_would_never_rise_is_warned_of(base, caplog, keys, warns):
    plan = make_plan(dg.Config(**base, algo="vrex", steps=5, **{"anneal_steps": 5, **keys}), SHELF)
    build_algorithm(plan, Line())
    assert ("penalty stays at 1" in caplog.text) == warns


@pytest.mark.parametrize(
    "preset",
    ["shapes", "shapes_boxes", "spurious", "classification", "detection", "detection_frozen"],
)
def test_a_default_preset_outlasts_the_wait_for_a_late_penalty(preset):
    for algo in ["vrex"] if "detection" in preset or "boxes" in preset else ["vrex", "fishr"]:
        config = resolve(dg.Config(preset=preset, algo=algo))
        usual = inspect.signature(ALGORITHMS[algo].__init__).parameters["anneal_steps"].default
        wait = config.section(algo).get("anneal_steps", usual)
        assert wait <= (config.steps or config.min_steps) / 2


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_method_searches_settings_that_it_has(name):
    ranges = dict(ALGORITHMS[name].search_ranges)
    assert ranges.keys() <= set(namespaces.parameters_of(ALGORITHMS[name]))
    assert ranges or name == "erm"


def test_trials_without_a_search_draw_about_the_presets_values(base):
    runs = planned(base, algos="erm,mldg_gc,vrex", seeds=1, trials=30)
    drawn = {run.method: [] for run in runs}
    for run in filter(lambda run: run.trial, runs):
        drawn[run.method].append(
            {"lr": run.config["lr"], **run.config["settings"].get(run.method, {})}
        )
    assert [set(own[0]) - {"lr"} for own in drawn.values()] == [
        set(),
        {"alpha", "beta"},
        {"penalty", "anneal_steps"},
    ]
    for method, key, low, high in [("erm", "lr", 6e-4, 0.015), ("mldg_gc", "alpha", 0.005, 0.5)]:
        values = [each[key] for each in drawn[method]]
        assert low <= min(values) < 2 * low and high / 2 < max(values) <= high
    assert [each["lr"] for each in drawn["erm"]] == [each["lr"] for each in drawn["vrex"]]
    assert {type(each["anneal_steps"]) for each in drawn["vrex"]} == {int}


def test_what_is_given_is_not_searched_and_a_search_replaces_the_built_in_one(base):
    *_, last = planned({**base, "lr": 0.5, "mldg.alpha": 3}, algos="mldg_gn", seeds=1, trials=2)
    assert last.config["lr"] == 0.5 and set(last.config["settings"]["mldg_gn"]) == {"beta"}
    *_, last = planned(base, algos="vrex", seeds=1, trials=2, search={"l2": [0.1]})
    assert not last.config["settings"] and "lr" not in last.config


@pytest.mark.parametrize("preset", [None, "domainbed"])
def test_every_methods_draws_are_valid_settings(preset, base):
    for run in planned({**base, "preset": preset}, algos="all", seeds=1, trials=2)[1::2]:
        assert run.method in ("erm", "dp", "dmtae", "dsn", "lowrank") or run.config["settings"]
        make_plan(dg.Config(**run.config), SHELF)


def test_mldg_gn_has_a_smaller_beta_wherever_more_than_a_head_learns(base):
    def beta(**keys):
        config = dg.Config(**{"dataset": "shapes", "unseen": "sketch", "algo": "mldg_gn", **keys})
        return make_plan(config, SHELF).config.settings[config.algo]["beta"]

    for preset in ("shapes", "classification"):
        assert beta(preset=preset, backbone="small_cnn") == 0.01
    for preset in ("shapes_boxes", "detection", "gwhd"):
        assert beta(dataset="shapes_boxes", preset=preset) == 1e-4
    assert beta(preset="classification", freeze=10) == beta(preset="pacs_finetune") == 1e-4
    assert beta(dataset="shapes_boxes", preset="detection_frozen") == 0.01
    assert beta(mldg={"alpha": 3}) == 0.01
    assert beta(**base) == beta(backbone="resnet18") == beta(algo="mldg") == 1
    assert beta(beta=3) == beta(mldg_gn={"beta": 3}) == 3


@pytest.mark.parametrize(
    ("beta", "backbone_learns", "warns"), [(1, True, True), (0.01, True, False), (1, False, False)]
)
def test_mldg_gn_warns_of_mldgs_beta_where_a_backbone_learns(
    base, caplog, beta, backbone_learns, warns
):
    network = conv_classifier()
    network.encoder.trainable = backbone_learns
    build_algorithm(make_plan(dg.Config(**base, algo="mldg_gn", beta=beta), SHELF), network)
    assert ("--set beta=0.0001" in caplog.text) == warns


@pytest.mark.parametrize(
    ("algo", "key", "borrowed", "own"),
    [("mldg_gc", "alpha", 0.001, 0.05), ("mldg_gn", "beta", 1.0, 1e-4)],
)
def test_a_run_and_a_sweep_that_began_on_mldgs_value_keep_it(
    algo, key, borrowed, own, base, tmp_path
):
    study = dg.Config(**base, preset="pacs_finetune", batch_size=6)
    config = study.replace(algo=algo, out=tmp_path / f"{algo}-sketch-0")
    stored_as_released(config, **{key: borrowed})
    assert goes_on(config)
    with pytest.raises(dg.UserError, match=f"{key} was {borrowed}"):
        goes_on(config.replace(**{key: own}))
    plan = plan_sweep(study, {"algos": algo, "seeds": 2}, SHELF)
    second = Runner(plan, tmp_path, SHELF).plan_of(plan.runs[1])
    assert second.config.settings[algo][key] == borrowed


@pytest.mark.parametrize("algo", ["irm", "{}:VREx"])
def test_a_run_stored_before_irms_later_settings_goes_on(algo, base, own, tmp_path):
    config = dg.Config(**base, algo=algo.format(own), out=tmp_path / "run")
    stored_as_released(config, dropped=("halves", "rescale"))
    assert goes_on(config)
    with pytest.raises(dg.UserError, match="rescale was False"):
        goes_on(config.replace(rescale=True))


def test_a_users_class_or_arm_keeps_a_name_that_a_later_method_has(base, own):
    config = {**base, "MMD": {"gamma": 3}}
    runs = planned(config, algos=f"all,{own}:MMD", arm={"mixup": {"lr": 1}}, seeds=1)
    rows = {run.method: make_plan(dg.Config(**run.config), SHELF) for run in runs}
    assert len(rows) == len(ALGORITHMS) and "mmd" not in rows
    assert rows["MMD"].config.settings["MMD"] == {"gamma": 3}
    assert rows["MMD"].algorithm is not dg.MMD and rows["mixup"].algorithm is dg.ERM


def test_a_sweep_begun_on_an_earlier_default_keeps_it_for_runs_still_to_come(tmp_path):
    given = dg.Config(dataset=write_boxes(tmp_path / "data"), unseen="sketch")
    plan = plan_sweep(
        given, {"algos": "erm,dp", "arm": {"new": {"config": "detection_frozen"}}}, SHELF
    )

    def backbones():
        runner = Runner(plan, tmp_path, SHELF)
        return [runner.plan_of(run).config.backbone for run in plan.runs[3:6]]

    today = backbones()
    first = plan.runs[0]
    stored_as_released(dg.Config(**first.config, preset="detection", out=tmp_path / first.folder))
    assert backbones() == ["resnet18", "resnet18", today[2]] and "resnet18" not in today
