"""What to tell someone who reaches for a well-known PyTorch name that microdl lacks."""

import fnmatch

_AS_TORCH = "it is only there as part of `torch`: run the program with `python -m microdl`, or call microdl.as_torch()"
_BATCHES = "give the function a batch, or call it in a loop"

# For each module, the advice for a group of names. A "*" stands for any letters.
_ADVICE = {
    "microdl": {
        "hub compiler overrides special testing version random": _AS_TORCH,
        "jit export fx": "record a graph with microdl.ir.trace, or write one with microdl.onnx.export",
        "profiler": "use microdl.profile",
        "fft complex* cfloat cdouble view_as_complex": "there are no complex tensors; use numpy.fft on tensor.numpy()",
        "quantization ao": "export with microdl.onnx.export and quantize with ONNX Runtime",
        "set_default_device set_default_tensor_type": "pass device= or call .to(device); see also set_default_dtype",
        "conv_* max_pool* avg_pool* *_norm dropout pixel_* relu_": "use the function in microdl.nn.functional",
        "histogram mode poisson": "use NumPy on tensor.detach().numpy()",
        "kron inner": "use einsum",
        "slogdet": "use logdet, or det(x).abs().log()",
        "range": "use arange, which leaves out the end",
        "vmap": _BATCHES,
    },
    "microdl.autograd": {"forward_ad": "use microdl.func.jvp", "profiler": "use microdl.profile"},
    "microdl.func": {"vmap": _BATCHES},
    "microdl.linalg": {"eig eigvals slogdet matrix_exp": "use numpy.linalg on tensor.numpy()"},
    "microdl.nn": {
        "Lazy* Uninitialized*": "give the layer its input size; microdl.summary(model, input) shows every shape",
        "Bilinear": "use microdl.einsum('ni,oij,nj->no', x1, weight, x2)",
        "EmbeddingBag": "use Embedding, then sum or mean",
        "FractionalMaxPool*": "use AdaptiveMaxPool2d or AdaptiveMaxPool3d",
        "common_types attention": _AS_TORCH,
        "NLLLoss2d": "use NLLLoss, which takes (N, C, H, W)",
    },
    "microdl.nn.functional": {
        "*_with_indices": "pass return_indices=True to the plain function",
    },
    "microdl.nn.utils": {"prune": "multiply the weight by a mask, with nn.utils.parametrize"},
    "microdl.utils": {"model_zoo": _AS_TORCH},
    "microdl.optim": {
        "SparseAdam Adafactor ASGD Rprop Muon": "use AdamW or SGD, or subclass Optimizer",
        "sgd adam adamw rmsprop adagrad adadelta lbfgs": "import the class from microdl.optim itself",
    },
    "microdl.vision.models": {
        "alexnet densenet* efficientnet* convnext* squeezenet* shufflenet* inception* googlenet": (
            "pip install --no-deps torchvision, and run the program with `python -m microdl`"
        ),
    },
}


def advice(module: str, name: str) -> str:
    """What to add to the message that a module lacks a name: nothing, or a colon and advice."""
    for patterns, text in _ADVICE.get(module, {}).items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return f": {text}"
    return ""


def _missing_name(module: str, name: str) -> AttributeError:
    return AttributeError(f"module {module!r} has no attribute {name!r}{advice(module, name)}")
