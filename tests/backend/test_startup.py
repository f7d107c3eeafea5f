import os
import sys

import pytest

from dg_keras.backend import startup


@pytest.mark.parametrize(
    ("flags", "users_choice", "expected"),
    [
        ("avx2 avx512f avx512bw", None, "1"),
        ("avx2", None, "0"),
        ("avx2 avx_vnni", None, "0"),  # TensorFlow alone would turn them on here.
        ("avx2", "1", "1"),
        ("asimd", None, None),
    ],
)
def test_onednn_needs_avx_512_unless_the_user_chooses(flags, users_choice, expected, monkeypatch):
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    monkeypatch.setattr(startup, "processor_flags", flags.split)
    monkeypatch.setattr(os, "environ", {"TF_ENABLE_ONEDNN_OPTS": "1"} if users_choice else {})
    startup.choose_kernels()
    assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == expected
