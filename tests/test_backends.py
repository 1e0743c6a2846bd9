import pytest

import microdl
from microdl import nn
from microdl.backends import cpu


def test_a_layer_can_be_asked_for_its_algorithms():
    image = microdl.zeros(8, 64, 16, 16)
    found = cpu.conv_algorithms(nn.Conv2d(64, 64, 3, padding=1), image)
    assert list(found) == ["forward", "input_grad", "weight_grad"]
    assert all(name.startswith("winograd F(") for name in found.values())
    with cpu.force_direct():
        assert set(cpu.conv_algorithms(nn.Conv2d(64, 64, 3, padding=1), image).values()) == {"direct"}
        head = cpu.conv_algorithms(nn.Sequential(nn.ReLU(), nn.ConvTranspose2d(64, 1, 4, 2)), image)
    assert (head["forward"], head["input_grad"]) == ("direct-dot", "direct")
    assert cpu.conv_algorithms(nn.Conv2d(64, 64, 3, padding=1), image) == found
    with pytest.raises(ValueError, match="applies a convolution"):
        cpu.conv_algorithms(nn.ReLU(), image)


def test_a_negative_pool_limit_is_refused():
    with pytest.raises(ValueError, match="at least 0"):
        cpu.set_pool_limit(-1)


def test_show_config_names_what_was_picked(capsys):
    microdl.show_config()
    rows = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    assert int(rows["threads"].split()[0]) == microdl.get_num_threads()
    assert rows["instruction set"].split()[0].replace("baseline", "default") == cpu.get_cpu_capability().lower()
