import numpy as np
import pytest

import microdl

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx")


class Blend(microdl.nn.Module):
    def forward(self, x):
        return x.lerp(x * 3, 0.75).lerp(x, x / 4)


@pytest.mark.parametrize("opset", [7, 8, 9, 17])
def test_lerp_is_exported_with_or_without_where(opset, tmp_path):
    microdl.onnx.export(Blend(), (microdl.ones(2),), tmp_path / "blend.onnx", opset_version=opset)
    session = onnxruntime.InferenceSession(tmp_path / "blend.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: np.array([1, 3], np.float32)})
    assert found.tolist() == [2.125, 4.125]
