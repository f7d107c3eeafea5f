"""Which keys a run chooses, given a user's own `choose` or another run's config."""

import pytest

import dg_keras as dg
from dg_keras.training.plan import make_plan
from tests.training.test_choice import (
    clusters,
    config_of,
    halves,  # noqa: F401
    trained_on_photos,
)


def grey(domain, label):
    return [[100 + 40 * label] * 3] * 2


def test_the_users_candidates_hold_beside_their_own_views(halves, tmp_path):  # noqa: F811
    given = {"views": 2, "augment": ["flip"], "choose": {"view_spread": [3, 1]}}
    results = trained_on_photos(grey, halves, tmp_path, **given)
    assert results["chosen"]["settings"] == {"view_spread": 3}
    assert dg.load_run(tmp_path).config.views == 2


def test_a_run_that_had_no_views_to_spread_goes_on(halves, tmp_path):  # noqa: F811
    first, again = (
        trained_on_photos(grey, halves, tmp_path, choose={"view_spread": [3]}) for _ in range(2)
    )
    assert first["chosen"]["settings"] == again["chosen"]["settings"] == {"view_spread": None}


@pytest.mark.parametrize("choose", [{"views": [2, 4]}, {"augment": [["flip"]]}])
def test_views_or_augment_alone_are_refused(choose, tmp_path):
    with pytest.raises(dg.UserError, match="views and augment together"):
        make_plan(config_of(clusters(), tmp_path, choose=choose))


def test_a_runs_config_chooses_anew_for_another_unseen_domain(features, tmp_path):
    values = {"dataset": features, "unseen": "sketch", "export": False, "steps": 10}
    dg.train(values | {"out": tmp_path / "a", "choose": {"l2": [0.1], "sampling": ["uniform"]}})
    reused = {"preset": tmp_path / "a/config.yaml", "out": tmp_path / "b"}
    assert not make_plan(dg.Config(**reused)).is_open
    reused |= {"unseen": "a", "sampling": "balanced"}
    for _ in range(2):  # The second finds the run finished.
        assert dg.train(reused)["chosen"]["settings"] == {"l2": 0.1}
    assert dg.load_run(tmp_path / "b").config.sampling == "balanced"
