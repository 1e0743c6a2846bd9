"""What kornia, MONAI and transformers ask of `torch`, without needing them. PyTorch runs the same program."""

import importlib.util

PROGRAM = """
import copy, io, pickle
import numpy as np, pytest, torch
from torch.utils.data._utils import collate

class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tagged):
            result.__dict__ = {"tag": "default"} | vars(result)
        return result

    def new_empty(self, *args, **kwargs):
        return super().new_empty(*args, **kwargs).as_subclass(Tagged)

leaf = torch.ones(2, requires_grad=True)
assert vars(leaf) == {}
(leaf.as_subclass(Tagged) * 3).sum().backward()
assert leaf.grad.tolist() == [3, 3]

tagged, file = torch.ones(2).as_subclass(Tagged), io.BytesIO()
tagged.tag = "mine"
torch.save(tagged, file)
file.seek(0)
for twin in (torch.load(file, weights_only=False), pickle.loads(pickle.dumps(tagged)), copy.deepcopy(tagged)):
    assert type(twin) is Tagged and vars(twin) == {"tag": "mine"} and twin.tolist() == [1, 1]

assert type(collate.default_collate([tagged, tagged])) is Tagged
collate.default_collate_fn_map[Tagged] = lambda batch, collate_fn_map: collate.collate_tensor_fn(batch).tolist()
assert collate.default_collate([{"a": tagged}] * 2) == {"a": [[1, 1], [1, 1]]}
assert isinstance(best := tagged.max(0), torch.return_types.max) and best.n_fields == 2

with torch.device("meta"):
    assert torch.nn.Conv2d(2, 2, 1).weight.is_meta and torch.get_default_device().type == "meta"
    assert torch.ones(1, device="cpu").is_cpu and torch.ones_like(leaf).is_cpu and (leaf + 1).is_cpu
    with torch.device("cpu"):
        assert torch.arange(2).is_cpu
    assert torch.tensor([1.0]).is_meta
assert torch.ones(1).is_cpu

x = torch.tensor([-1.0, 2.0])
assert torch.clamp_(x, min=0) is x and x.tolist() == [0, 2] and not x.is_inference()
assert (x.shape + np.array(1)).tolist() == [3] and x.shape + (1,) == (2, 1)
assert torch.autograd.forward_ad.unpack_dual(x).tangent is None
assert torch.finfo(torch.float8_e4m3fn).max == 448 and torch.finfo(torch.float8_e5m2).max == 57344
with pytest.raises(RuntimeError, match="too big"):
    torch._assert_async(x[1] < 1, "too big")

torch.manual_seed(0)
weight = torch.nn.init.sparse_(torch.empty(10, 500), 0.25, std=2)
assert (weight == 0).sum(0).unique().tolist() == [3] and (weight == 0).sum(1).min() > 100
assert weight[weight != 0].std().item() == pytest.approx(2, rel=0.05)
assert torch.distributions.Beta(2.0, 6.0).rsample((4000,)).mean().item() == pytest.approx(0.25, abs=0.01)
"""


def test_it_holds_on_microdl_as_on_pytorch(python, as_torch):
    as_torch(PROGRAM)
    if importlib.util.find_spec("torch"):
        python("-c", PROGRAM)


def test_what_can_only_be_declared_raises_when_used(as_torch):
    as_torch("""
        import pytest, torch

        x, unpack = torch.ones(1, requires_grad=True), torch.autograd.forward_ad.unpack_dual
        ops = torch.library.custom_op("my::op", abs, mutates_args=()), torch.library.custom_op("my::op")(abs)
        uses = [
            *(lambda op=op: op(x) for op in ops),
            torch.distributions.Beta(x, x).rsample,
            torch.device("cuda").__enter__,
            lambda: torch.func.jvp(unpack, (x,), (x,)),
        ]
        for use in uses:
            with pytest.raises(NotImplementedError):
                use()
        with pytest.raises(RuntimeError, match="float8_e4m3fn"):
            x.to(dtype=torch.float8_e4m3fn)
    """)
