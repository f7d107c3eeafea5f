"""What users' scripts, commands and config files rely on. Additions are free.

Each interface_COMMIT.json describes a release. Never write one again.
"""

import json
import pkgutil
import re
from pathlib import Path

import pytest

import dg_keras as dg
from tests.released.interface import help_by_flag, parameters_of

RELEASES = {
    path.stem.removeprefix("interface_"): json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("interface_*.json"))
}

CHANGED = {"precision='float32'": "precision='auto'"}
"""Defaults that have changed on purpose. CHANGELOG.md has the upgrade step."""


def each(section):
    """Parameters for each entry of a section, in each release: its key and its value."""
    return [
        pytest.param(key, value, id=f"{release}-{key}")
        for release, pinned in RELEASES.items()
        for key, value in pinned[section].items()
    ]


@pytest.mark.parametrize(("command", "flags"), each("flags"))
def test_a_command_keeps_its_flags(command, flags):
    assert set(flags.split()) <= help_by_flag(command).keys()


@pytest.mark.parametrize(("flag", "choices"), each("choices"))
def test_train_still_offers_each_preset_and_built_in(flag, choices):
    offered = re.findall(r"\w+", help_by_flag("train")[flag])
    assert set(choices.split()) <= set(offered)


@pytest.mark.parametrize("release", RELEASES)
def test_config_keys_keep_their_defaults(release):
    defaults = {key: getattr(dg.Config(), key) for key in RELEASES[release]["config"]}
    assert json.loads(json.dumps(defaults)) == RELEASES[release]["config"]


@pytest.mark.parametrize("release", RELEASES)
def test_every_public_name_remains(release):
    assert set(RELEASES[release]["names"].split()) <= set(dg.__all__)
    assert issubclass(dg.UserError, Exception)


@pytest.mark.parametrize(("path", "released"), each("parameters"))
def test_a_released_call_still_means_the_same(path, released):
    """The paths are the public names, their documented methods and the manual's deeper imports."""
    # The pins name sweep and report by an undocumented module, for their public names.
    today = parameters_of(pkgutil.resolve_name(path.replace("dg_keras.studies:", "dg_keras:")))
    positional, keyword = released["positional"].split("; "), released["keyword"].split("; ")
    positional, keyword = list(filter(None, positional)), list(filter(None, keyword))
    keyword = [CHANGED.get(text, text) for text in keyword]
    required = {text for text in positional + keyword if "=" not in text}

    def as_released(text):
        """A required parameter may gain a default."""
        return name if (name := text.partition("=")[0]) in required else text

    now = [as_released(text) for text in today["positional"] + today["keyword"]]
    assert now[: len(today["positional"])][: len(positional)] == positional
    assert set(keyword) <= set(now)
    assert {text for text in now if "=" not in text} <= required
