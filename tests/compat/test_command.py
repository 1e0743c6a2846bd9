"""`python -m microdl` and `as_torch()`."""

import pytest

REPORT = """
import atexit, os, sys, torch, neighbour
atexit.register(lambda: print(neighbour.NAME, sys.modules["__main__"].torch.Tensor.__module__))
print(__name__, os.path.basename(__file__), sys.argv[1:], os.getcwd() in sys.path)
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("program", "file"), [(["app/train.py"], "train.py"), (["app"], "__main__.py"), (["-m", "train"], "train.py")]
)
def test_a_program_runs_as_under_python(python, tmp_path, program, file):
    folder = tmp_path if program[0] == "-m" else tmp_path / "app"
    folder.mkdir(exist_ok=True)
    (folder / file).write_text(REPORT, encoding="utf-8-sig")
    (folder / "neighbour.py").write_text("NAME = 'beside'")
    printed = python("-m", "microdl", *program, "0", "-m", "--help").splitlines()
    assert printed == [f"__main__ {file} ['0', '-m', '--help'] {folder == tmp_path}", "beside microdl._tensor"]


def test_mistakes_and_failures_set_the_status(python):
    assert "usage" in python("-m", "microdl", status=2)
    assert "'absent.py'" in python("-m", "microdl", "absent.py", status=2)
    assert "ZeroDivisionError" in python("-m", "microdl", "-c", "1 / 0", status=1)


def test_nothing_changes_without_the_call_and_it_refuses_to_come_second(python):
    program = """
        import os, sys, types
        before = list(sys.meta_path), list(sys.path), dict(os.environ)
        import microdl.nn, microdl.optim
        microdl.compile, microdl.as_torch
        assert before == (sys.meta_path, sys.path, dict(os.environ)) and "torch" not in sys.modules
        sys.modules["torch"] = types.ModuleType("torch")
        microdl.as_torch()
    """
    assert "`torch` is already imported" in python("-c", program, status=1)


def test_the_alias_shows_microdl_and_leaves_it_as_it_was(as_torch):
    as_torch("""
        import importlib.metadata, importlib.util, pytest, microdl
        from unittest import mock
        import torch, torch.nn.functional as F
        from torch.nn import *
        from torch.optim.sgd import SGD
        from torch.nn.utils.weight_norm import weight_norm

        microdl.as_torch()
        assert torch.Tensor is microdl.Tensor and Conv2d is microdl.nn.Conv2d and SGD is torch.optim.__dict__["SGD"]
        assert torch.nn.functional is F and torch.nn.utils.weight_norm is weight_norm
        assert torch.save is not microdl.save and not hasattr(microdl, "jit") and not hasattr(microdl.nn, "attention")
        assert (str(torch.float32), repr(torch.ones(2).shape)) == ("torch.float32", "torch.Size([2])")
        assert "2.2" < torch.__version__ < (3, 0) and importlib.metadata.version("torch") == torch.__version__

        torch.backends.cudnn.benchmark = True
        assert microdl.backends.cudnn.benchmark
        torch.load = None
        assert microdl.load is not None
        with mock.patch("torch.nn.functional.relu", lambda *args, **kwargs: "patched"):
            assert F.relu() == microdl.nn.functional.relu() == "patched"
        assert F.relu is microdl.nn.functional.relu and F.relu(torch.ones(1)) == 1

        assert not hasattr(torch, "nonsense") and not hasattr(torch.jit, "nonsense")
        assert importlib.util.find_spec("torch.nonsense") is None
        with pytest.raises(AttributeError, match="microdl.*input size"):
            torch.nn.LazyLinear
    """)


def test_every_listed_name_is_there(as_torch):
    as_torch("""
        import importlib
        from microdl._compat import alias, names

        for path in names.MODULES:
            if path.partition(".")[0] in alias.aliased_packages():
                module = importlib.import_module(path)
                for name in names.listed(path):
                    getattr(module, name)
    """)


def test_every_listed_name_is_one_of_pytorchs():
    from microdl._compat import names

    torch = pytest.importorskip("torch")
    for path in sorted(names.MODULES):
        if path.partition(".")[0] == torch.__name__:
            module = pytest.importorskip(path) if path != "torch.ops" else torch.ops
            assert [name for name in names.listed(path) if not hasattr(module, name)] == [], path


def test_compilers_pass_through_and_the_rest_raises_when_used(as_torch):
    as_torch("""
        import pytest, torch
        from torch.ao.quantization import QuantStub

        model = torch.nn.Linear(1, 1)
        assert torch.jit.script(model) is torch.jit.trace(model, torch.ones(1)) is torch.compile(model) is model
        assert torch.jit.ignore(drop=True)(len) is torch.jit.ignore(True)(len) is torch.fx.wrap(len) is len
        assert not torch.jit.is_scripting() and not isinstance(model, (torch.jit.ScriptModule, torch.fx.Proxy))

        class Tracer(torch.fx.Tracer):
            pass

        for use in (Tracer, QuantStub, lambda: torch.jit.load("a.pt"), lambda: torch.ones(1, dtype=torch.complex64)):
            with pytest.raises(RuntimeError, match="microdl"):
                use()
    """)


HELPERS = """
from collections import OrderedDict, defaultdict, namedtuple
from typing import Optional
import pytest, torch
from torch.utils import _pytree as pytree

Pair = namedtuple("Pair", "a b")
tree = OrderedDict(x=[1, (2, None)], y=Pair(3, {"z": {4}}), w=defaultdict(int, k=5))
leaves, spec = pytree.tree_flatten(tree)
assert leaves == [1, 2, None, 3, {4}, 5] and repr(pytree.tree_unflatten(leaves, spec)) == repr(tree)
assert pytree.tree_map(max, [1, {"a": 4}], [2, {"a": 3}]) == [2, {"a": 4}]

x = torch.ones(2)
torch.testing.assert_close({"a": [x]}, {"a": [x + 1e-6]})
for other in (x + 1e-4, x.double(), x[:1], x * torch.nan):
    with pytest.raises(AssertionError):
        torch.testing.assert_close(x, other)
assert torch.jit.isinstance([x, None], list[Optional[torch.Tensor]]) and not torch.jit.isinstance([1], list[str])
with torch.random.fork_rng():
    first = torch.rand(1)
assert first == torch.rand(1) and torch.special.expit(x * 0).tolist() == [0.5, 0.5]
assert torch.frombuffer(bytearray([1, 0, 2, 0]), dtype=torch.int16, offset=2).tolist() == [2]
"""


def test_small_helpers_do_as_pytorchs(as_torch):
    as_torch(HELPERS)
    pytest.importorskip("torch")
    exec(HELPERS, {})


HOGWILD = """
import subprocess, sys
import torch, torch.multiprocessing as mp

def work(rank, model, private):
    assert torch.Tensor.__module__.startswith("microdl") and isinstance(model.bias, torch.nn.Parameter)
    model.bias.data[rank] = private[rank] = 7

def fail(rank):
    if rank:
        raise KeyError("lost")
    mp.Event().wait()

if __name__ == "__main__":
    model, private = torch.nn.Linear(1, 2).share_memory(), torch.zeros(2)
    mp.start_processes(work, (model, private), nprocs=2, start_method=sys.argv[1])
    print(model.bias.tolist(), private.tolist(), flush=True)
    if sys.argv[1] == "fork":
        subprocess.run([sys.executable, "-c", "from torch.nn import Linear; print(Linear.__module__)"])
        mp.start_processes(fail, nprocs=2, join=True, start_method="fork") if sys.argv[2:] else None
"""


def test_children_get_the_alias_and_share_what_was_shared(python, tmp_path):
    (tmp_path / "hogwild.py").write_text(HOGWILD)
    assert python("-m", "microdl", "hogwild.py", "spawn") == "[7.0, 7.0] [0.0, 0.0]\n"
    assert python("-m", "microdl", "hogwild.py", "fork") == "[7.0, 7.0] [0.0, 0.0]\nmicrodl.nn.modules.linear\n"
    assert "KeyError: 'lost'" in python("-m", "microdl", "hogwild.py", "fork", "fail", status=1)


def test_torchvision_is_microdls_where_there_is_none(python):
    python(
        "-c",
        """
        import subprocess, sys, microdl
        sys.modules["torchvision"] = None
        microdl.as_torch()
        import torchvision.transforms.functional as F
        from torchvision.ops.misc import FrozenBatchNorm2d

        assert F.normalize is microdl.vision.transforms.functional.normalize
        frozen, norm, x = FrozenBatchNorm2d(2), microdl.nn.BatchNorm2d(2), microdl.randn(2, 2, 3, 3)
        norm(x)
        frozen.load_state_dict(norm.state_dict())
        assert microdl.equal(frozen(x), norm.eval()(x))
        child = "from torchvision.models import ResNet; assert ResNet.__module__.startswith('microdl')"
        subprocess.run([sys.executable, "-c", child], check=True)
        """,
    )
