"""What to tell someone who reaches for a well-known PyTorch name that microdl lacks."""

import fnmatch

_SEQUENCES = "microdl is for convolutional networks; use nn.Conv1d, or nn.Linear and F.scaled_dot_product_attention"
_WEIGHTS = "download the weights yourself and read them with microdl.load(path)"
_BATCHES = "give the function a batch, or call it in a loop"

# For each module, the advice for a group of names. A "*" stands for any letters.
_ADVICE = {
    "microdl": {
        "hub": _WEIGHTS,
        "jit export fx": "record a graph with microdl.ir.trace, or write one with microdl.onnx.export",
        "multiprocessing": "use Python's multiprocessing, or start the script under mpiexec to train in parallel",
        "profiler": "use microdl.profile",
        "distributions": "draw with randn, rand, bernoulli or multinomial; mean + std * randn_like(std) is rsample",
        "fft complex* cfloat cdouble view_as_complex": "there are no complex tensors; use numpy.fft on tensor.numpy()",
        "special": "erf, erfc, erfinv, expm1, log1p, logsumexp, sigmoid and xlogy are in microdl itself",
        "testing": "use microdl.allclose, or numpy.testing on tensor.numpy()",
        "quantization ao": "export with microdl.onnx.export and quantize with ONNX Runtime",
        "set_default_device set_default_tensor_type": "pass device= or call .to(device); see also set_default_dtype",
        "version": "see microdl.__version__ and microdl.show_config()",
        "random": "manual_seed, get_rng_state and set_rng_state are in microdl itself",
        "conv_* max_pool* avg_pool* *_norm dropout pixel_* relu_": "use the function in microdl.nn.functional",
        "histogram bucketize searchsorted isin mode svd qr poisson cov": "use NumPy on tensor.detach().numpy()",
        "tensordot kron inner": "use einsum",
        "slogdet": "use logdet, or det(x).abs().log()",
        "range": "use arange, which leaves out the end",
        "aminmax": "use amin and amax",
        "logit": "use log(x / (1 - x))",
        "_foreach_*": "call the method on each tensor in a loop",
        "vmap": _BATCHES,
    },
    "microdl.autograd": {"forward_ad": "use microdl.func.jvp", "profiler": "use microdl.profile"},
    "microdl.func": {"vmap": _BATCHES},
    "microdl.linalg": {
        "solve": "use inv, or cholesky and microdl.cholesky_solve",
        "svd* qr lstsq eig eigvals* slogdet matrix_*": "use eigh, pinv or norm, or numpy.linalg on tensor.numpy()",
    },
    "microdl.nn": {
        "RNN* LSTM* GRU* Transformer* MultiheadAttention CTCLoss": _SEQUENCES,
        "Lazy* Uninitialized*": "give the layer its input size; microdl.summary(model, input) shows every shape",
        "SyncBatchNorm": "use BatchNorm2d, which keeps each process's own statistics, or GroupNorm",
        "Bilinear": "use microdl.einsum('ni,oij,nj->no', x1, weight, x2)",
        "EmbeddingBag": "use Embedding, then sum or mean",
        "FractionalMaxPool*": "use AdaptiveMaxPool2d or AdaptiveMaxPool3d",
        "common_types": "annotate with int | tuple[int, ...]",
        "NLLLoss2d": "use NLLLoss, which takes (N, C, H, W)",
    },
    "microdl.nn.functional": {
        "multi_head_attention_forward": _SEQUENCES,
        "gumbel_softmax": "use softmax((logits - empty_like(logits).exponential_().log()) / tau, dim)",
        "upsample_*": "use interpolate",
        "*_with_indices": "pass return_indices=True to the plain function",
    },
    "microdl.nn.utils": {
        "parametrizations": "use nn.utils.spectral_norm or nn.utils.weight_norm",
        "parametrize prune": "subclass the layer, and compute its weight in forward",
        "remove_spectral_norm": "copy the layer's weight and bias into a plain layer",
        "rnn": _SEQUENCES,
    },
    "microdl.utils": {
        "tensorboard": "use the Trainer's CSVLogger and history.plot, or the tensorboardX package",
        "model_zoo": _WEIGHTS,
    },
    "microdl.optim": {
        "Adamax NAdam RAdam SparseAdam Adafactor ASGD Rprop Muon": "use AdamW or SGD, or subclass Optimizer",
        "sgd adam adamw rmsprop adagrad adadelta lbfgs": "import the class from microdl.optim itself",
    },
    "microdl.vision.models": {
        "ResNet18_Weights ResNet34_Weights ResNet50_Weights": "call model.load_state_dict(microdl.load(path))",
        "resnet101 resnet152 resnext* wide_resnet*": "build it with ResNet(Bottleneck, layers, ...)",
        "vgg* alexnet densenet* mobilenet* efficientnet* convnext* squeezenet* shufflenet* inception* googlenet": (
            "copy torchvision's definition and change its imports; its weights then load with microdl.load"
        ),
    },
}


def _advice(module: str, name: str) -> str:
    for patterns, advice in _ADVICE.get(module, {}).items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return f": {advice}"
    return ""


def _missing_name(module: str, name: str) -> AttributeError:
    """The error for a name that is not in a module, with advice if there is any."""
    return AttributeError(f"module {module!r} has no attribute {name!r}{_advice(module, name)}")
