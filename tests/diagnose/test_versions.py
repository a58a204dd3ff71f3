import pytest

from jumar.diagnose import versions
from jumar.errors import InputError

GOOD = {"torch": "2.10.0+cpu", "transformers": "5.5.4", "peft": "0.18.1", "datasets": "4.1.0"}


def test_this_environment_is_accepted():
    assert versions.library_faults(versions.installed) == []


@pytest.mark.parametrize("torch", ["2.10.0+cpu", "2.10.0a0+git1", "2.13", "a-local-build"])
def test_builds_of_a_new_enough_release_are_accepted(torch):
    assert versions.library_faults({**GOOD, "torch": torch}.get) == []


def test_an_image_with_transformers_4_gets_every_fix_at_once(monkeypatch):
    image = {**GOOD, "transformers": "4.57.6", "peft": "0.12.0", "vllm-ascend": "0.23.0rc1"}
    monkeypatch.setattr(versions, "installed", image.get)
    with pytest.raises(InputError, match=r"4\.57\.6 is too old.*pip install transformers==5\.5\.4\n.*peft>="):
        versions.require_libraries()


def test_torch_is_never_upgraded_alone_beside_torch_npu():
    [(_, fix)] = versions.library_faults({**GOOD, "torch": "2.7.1", "torch-npu": "2.7.1"}.get)
    assert "CANN 9.1.0" in fix
