import keras
import pytest

from dg_keras.errors import UserError
from dg_keras.networks.network import load_keras_file


class Doubling(keras.Layer):
    def call(self, inputs):
        return 2 * inputs


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.keras"
    keras.Sequential([keras.Input((50,)), keras.layers.Dense(200), Doubling()]).save(path)
    return path


DAMAGE = {
    "empty": lambda whole: b"",
    "halved": lambda whole: whole[: len(whole) // 2],
    "last bytes": lambda whole: whole[:-5],
    "first bytes": lambda whole: whole[100:],
    "zeroed weights": lambda whole: whole[:-20_000] + bytes(8) + whole[-19_992:],
    "config": lambda whole: whole.replace(b'"units": 200', b'"units": 300'),
    "a web page": lambda whole: b"<html>Sign in</html>",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_called_so(damage, saved, tmp_path):
    (tmp_path / "model.keras").write_bytes(DAMAGE[damage](saved.read_bytes()))
    with pytest.raises(UserError, match=r"model\.keras is damaged") as refusal:
        load_keras_file(tmp_path / "model.keras")
    assert "not found" not in str(refusal.value)


def test_a_users_class_is_needed_and_can_be_given(saved):
    with pytest.raises(UserError, match=r"Cannot open the model"):
        load_keras_file(saved)
    with keras.saving.custom_object_scope({"Doubling": Doubling}):
        assert type(load_keras_file(saved).layers[-1]) is Doubling
