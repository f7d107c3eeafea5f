"""What a run's table says to expect somewhere new."""

from statistics import fmean

import pytest

from dg_keras.runs.results import LEFT_OUT, Results


def split_of(count=50, **values):
    counts = {name: 3 if name == "tiny" else count for name in values}
    return {
        "mean": fmean(values.values()),
        "worst": min(values.values()),
        "metrics": {"pooled_accuracy": 0.5},
        "domains": {n: {"value": v, "count": counts[n], "metrics": {}} for n, v in values.items()},
    }


def left_out(folds=None, **values):
    scores, folds = split_of(**values), folds or [[name] for name in values]
    summary = {"mean": scores["mean"], "worst": scores["worst"], "domains": values}
    return {LEFT_OUT: summary | {"folds": folds, "scores": scores}, "trained_on": list(values)}


def table(**keys):
    results = {"algo": "erm", "dataset": "cells", "metric": "accuracy", "selected_step": 900}
    results |= {"selection": "source_validation", "in_distribution": ["val"], "unseen": []}
    results |= {"steps": 900, "splits": {"val": split_of(a=0.87)}}
    return " ".join(Results(results | keys).table().split())


def test_the_sources_left_out_come_before_validation():
    text = table(**left_out(a=0.8, b=0.4), chosen={"settings": {"l2": 0.1, "x": [True, None]}})
    wanted = [
        "expect about 60.0% accuracy, and 40.0% at a site as hard as the worst, b.",
        "leaving 2 source domains out of training in turn.",
        "Validation is of known sites",
        "Chosen by leaving sources out: l2=0.1, x=[true, null].",
        "sources left out a 50 80.0 b 50 40.0 mean of domains 60.0",
        "val (in-distribution) a 50 87.0",
    ]
    places = list(map(text.index, wanted))
    assert places == sorted(places)
    assert "chance" not in text


def test_what_weakens_the_figure_is_said():
    keys = left_out([["a", "tiny"], ["b"]], a=0.8, b=0.7, tiny=0.0)
    keys[LEFT_OUT]["steps"] = 450
    keys["trained_on"].append("inherited")
    text = table(**keys, splits={})
    assert "in 2 groups. Those runs took 450 steps for 900" in text
    assert "Not left out: inherited." in text
    assert "tiny rests on 3 images, so it may be chance. The worst of those with 20" in text
    assert "or more had 70.0%." in text


@pytest.mark.parametrize("val", [{"c": 0.5}, {"a": 0.9, "c": 0.5}])
def test_a_validation_domain_that_was_left_out_leads_instead(val):
    text = table(trained_on=["a", "b"], splits={"val": split_of(**val)})
    assert "expect about 50.0% accuracy, as at c." in text
    assert "1 validation domain that the model never trained on" in text
    assert "known sites" not in text


def test_nothing_is_promised_without_a_domain_left_out():
    assert "nothing is known of new sites." in table(trained_on=["a"])
    assert "new sites, but for the test below." in table(trained_on=["a"], unseen=["z"])
    assert "see --leave_out_sources" in table(trained_on=["a", "b"])


def test_the_results_of_other_commands_and_of_earlier_releases_get_no_headline():
    assert "(step 900, selected on source validation) split domain" in table()
