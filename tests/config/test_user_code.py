"""A class from a notebook has no file, so a run knows it by its code and values."""

import pytest

from dg_keras.config.user_code import checksum, python_object

CELL = """
import dataclasses, functools

@dataclasses.dataclass
class Options:
    rate: float

OPTIONS, WEIGHTS, SEEN, POWER = Options(0.1), {"a": [0.2]}, [], 3

def defined():
    class Mine:
        _scale = 4

        @functools.cache
        def cached(self):
            return 5

        def step(self, values, *, shift=6):
            SEEN.append(self.results)
            return [v**POWER for v in values if v in {7, "x"}], OPTIONS, WEIGHTS, unset

    return Mine
    unset = None
"""


def checksum_of(cell, **others):
    exec(cell, others := {"__name__": "__main__", **others})
    return checksum(python_object(others["defined"](), "Mine")), others


@pytest.mark.parametrize("value", ["0.1", "0.2", "3", "4", "5", "6", "7"])
def test_an_edit_to_any_value_that_it_uses_shows(value):
    assert checksum_of(CELL.replace(value, "9"))[0] != checksum_of(CELL)[0]


def test_its_own_logs_and_the_notebooks_other_names_do_not():
    first, names = checksum_of(CELL)
    names["SEEN"].append(1)
    assert (
        checksum(python_object(names["defined"](), "Mine"))
        == first
        == checksum_of(CELL, results=1)[0]
    )
