"""Every name that the aliases have beyond microdl's own. Nothing is made up on demand: what is not here is missing.

For each module, a table leads from where names come from to the names. That is a module of microdl, which has them
under the same name or the one after a "=", or a maker of stand-ins.
"""

import datetime
import functools
import importlib
import operator
import re
from typing import Any

from microdl._compat.stand_ins import (
    AbsentType,
    answers,
    choices,
    constant,
    empty_block,
    no_effect,
    passes_through,
    registers,
    unsupported,
)

_false, _none = answers(False), constant(None)
_graphs = unsupported("it runs models as they are; microdl.ir.trace records a graph, and torch.onnx.export writes one")
_quantized = unsupported("it does not quantize; export with torch.onnx.export and quantize with ONNX Runtime")
_complex = unsupported("there are no complex tensors; use numpy.fft on tensor.numpy()")
_custom = unsupported("it cannot run C++ ops or register new ones; write a torch.autograd.Function")
_lazy = unsupported("give the layer its input size; microdl.summary(model, input) shows every shape")
_sharded = unsupported("its one way to train in parallel is DistributedDataParallel, under mpiexec")
_profiler = unsupported("use microdl.profile")
_modes = unsupported("its ops cannot be intercepted; use module hooks, microdl.profile or microdl.summary")
_streams = unsupported("it queues all work on one stream")


def _torch(path: str) -> Any:
    return importlib.import_module("torch")


# Where PyTorch keeps classes and functions that microdl keeps elsewhere. Programs import them, and pickles name them.
HOMES = {
    "torch.amp.autocast_mode": "autocast",
    "torch.amp.grad_scaler": "GradScaler",
    "torch.autograd.anomaly_mode": "detect_anomaly set_detect_anomaly",
    "torch.autograd.grad_mode": "enable_grad inference_mode no_grad set_grad_enabled",
    "torch.autograd.gradcheck": "gradcheck gradgradcheck",
    "torch.autograd.variable": "Variable",
    "torch.cuda.amp.autocast_mode": "autocast",
    "torch.cuda.amp.grad_scaler": "GradScaler",
    "torch.nn.modules.activation": "MultiheadAttention",
    "torch.nn.modules.batchnorm": "SyncBatchNorm",
    "torch.nn.modules.channelshuffle": "ChannelShuffle",
    "torch.nn.modules.fold": "Fold Unfold",
    "torch.nn.modules.pixelshuffle": "PixelShuffle PixelUnshuffle",
    "torch.nn.parallel.data_parallel": "DataParallel",
    "torch.nn.parallel.distributed": "DistributedDataParallel",
    "torch.nn.utils.convert_parameters": "parameters_to_vector vector_to_parameters",
    "torch.nn.utils.spectral_norm": "spectral_norm remove_spectral_norm",
    "torch.nn.utils.weight_norm": "weight_norm remove_weight_norm",
    **{
        f"torch.optim.{name.lower()}": name
        for name in ["Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "LBFGS", "NAdam", "RAdam", "RMSprop", "SGD"]
    },
    "torchvision.transforms.transforms": "Compose",
}

# These hide microdl's names. All the others below count only where microdl has none.
REPLACED = {
    "torch": {"save", "load", "__version__"},
    "torch.serialization": {"save", "load"},
    "torchvision": {"__version__"},
}

_QUANTIZATION = {_quantized: "QuantStub DeQuantStub convert fuse_modules prepare prepare_qat quantize_dynamic"}
_IN_PLACE = (
    "abs ceil clamp clamp_max clamp_min clip cos erf exp fill floor log nan_to_num neg reciprocal relu round rsqrt "
    "sigmoid sin sqrt square tanh trunc zero"
)
_ADDED: dict[str, dict[Any, str]] = {
    "torch": {
        "_compat.files": "save load",
        "_compat.small": (
            "__version__=torch_version _assert _assert_async _check get_default_device set_default_device "
            "set_default_tensor_type scalar_tensor asarray frombuffer UntypedStorage _sample_dirichlet "
            "is_autocast_cpu_enabled get_autocast_cpu_dtype get_autocast_gpu_dtype"
        ),
        "": "ger=outer spmm=mm swapdims=transpose " + " ".join(f"{each}_=Tensor.{each}_" for each in _IN_PLACE.split()),
        "nn.functional": (
            "adaptive_avg_pool1d avg_pool1d celu conv_transpose1d conv_transpose2d conv_transpose3d max_pool1d "
            "max_pool2d max_pool3d pixel_shuffle pixel_unshuffle prelu selu"
        ),
        "_errors": "OutOfMemoryError",
        _torch: "torch",
        AbsentType: (
            "complex32 complex64 complex128 cfloat cdouble uint16 uint32 uint64 qint8 qint32 quint8 float8_e4m3fn "
            "float8_e5m2"
        ),
        _complex: "complex polar view_as_complex view_as_real stft",
        _graphs: "Graph Node Value PyTorchFileReader ScriptModule ScriptFunction SymBool SymFloat SymInt",
    },
    "torch.serialization": {
        "_compat.files": "save load add_safe_globals get_safe_globals safe_globals",
        constant(2): "DEFAULT_PROTOCOL",
    },
    "torch.hub": {
        "_compat.hub": (
            "HASH_REGEX _get_torch_home download_url_to_file get_dir load load_state_dict_from_url set_dir "
            "tqdm urlparse"
        ),
    },
    "torch.utils.model_zoo": {"_compat.hub": "load_url=load_state_dict_from_url tqdm"},
    "torch.version": {"_compat.small": "__version__=torch_version", _none: "cuda hip xpu git_version"},
    "torch.torch_version": {"_compat.version": "TorchVersion", "_compat.small": "__version__=torch_version"},
    # Compilers, which would only have changed the speed
    "torch.jit": {
        passes_through: (
            "script trace trace_module freeze optimize_for_inference export ignore unused interface script_method "
            "script_if_tracing _script_if_tracing _overload _overload_method"
        ),
        _false: "is_scripting is_tracing",
        "_compat.small": "Final annotate Attribute isinstance=is_instance TracerWarning ScriptModule",
        empty_block: "optimized_execution fuser",
        _graphs: "save load RecursiveScriptModule TracedModule ScriptFunction",
    },
    "torch.jit.annotations": {
        "_compat.small": "Any Dict List Optional Tuple Union BroadcastingList1 BroadcastingList2 BroadcastingList3"
    },
    "torch._jit_internal": {passes_through: "_copy_to_script_wrapper", "_compat.small": "Final"},
    "torch.compiler": {
        "_compat.switches": "compile",
        passes_through: "disable allow_in_graph assume_constant_result",
        _false: "is_compiling is_dynamo_compiling is_exporting",
        no_effect: "reset cudagraph_mark_step_begin",
    },
    "torch._dynamo": {
        passes_through: "disable allow_in_graph assume_constant_result",
        _false: "is_compiling",
        no_effect: "reset graph_break mark_dynamic mark_static",
        _graphs: "OptimizedModule",
    },
    "torch._dynamo._trace_wrapped_higher_order_op": {_modes: "TransformGetItemToIndex"},
    "torch._dynamo.config": {constant(False): "suppress_errors verbose", constant(8): "cache_size_limit"},
    "torch._dynamo.eval_frame": {_graphs: "OptimizedModule"},
    "torch._dynamo.utils": {_false: "is_compile_supported"},
    "torch._inductor": {},
    "torch._inductor.config": {},
    "torch.fx": {passes_through: "wrap", _graphs: "Graph GraphModule Interpreter Node Proxy Tracer symbolic_trace"},
    "torch.fx.graph_module": {
        _graphs: "GraphModule _CodeOnlyModule _copy_attr",
        constant("_user_preserved_attributes"): "_USER_PRESERVED_ATTRIBUTES_KEY",
    },
    "torch.fx.node": {_graphs: "Node Target"},
    "torch.fx.proxy": {_graphs: "Proxy"},
    "torch.export": {_graphs: "Dim ExportedProgram export load save"},
    "torch.onnx": {no_effect: "register_custom_op_symbolic", _false: "is_in_onnx_export"},
    "torch.onnx.symbolic_helper": {registers: "parse_args"},
    "torch.onnx.symbolic_opset11": {},
    "torch.nn.attention": {
        empty_block: "sdpa_kernel",
        choices("MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION"): "SDPBackend",
    },
    "torch.nn.attention.flex_attention": {
        unsupported("use scaled_dot_product_attention"): "AuxRequest BlockMask create_block_mask flex_attention",
        constant(128): "_DEFAULT_SPARSE_BLOCK_SIZE",
    },
    "torch.backends.cuda": {
        empty_block: "sdp_kernel",
        no_effect: "enable_flash_sdp enable_math_sdp enable_mem_efficient_sdp",
    },
    "torch.backends.cudnn": {empty_block: "flags"},
    "torch.backends.mkldnn": {_false: "is_available", constant(False): "enabled"},
    "torch.backends.opt_einsum": {_false: "is_available", constant(False): "enabled"},
    "torch.cpu": {answers(True): "is_available", answers(1): "device_count"},
    "torch.cpu.amp": {"_compat.small": "autocast=cpu_autocast"},
    "torch.autograd.forward_ad": {"_compat.small": "unpack_dual"},
    "torch.autograd.graph": {unsupported("use torch.utils.checkpoint to save memory"): "save_on_cpu"},
    "torch.autograd.profiler": {empty_block: "record_function", _profiler: "profile emit_nvtx EventList"},
    "torch.profiler": {
        empty_block: "record_function",
        _false: "kineto_available",
        choices("CPU CUDA XPU"): "ProfilerActivity",
        _profiler: "profile schedule ProfilerAction tensorboard_trace_handler",
    },
    # C++ extensions. torchvision registers its own on import, and they raise when called.
    "torch.ops": {"_compat.extensions": "load_library torchvision image"},
    "torch.library": {
        "_compat.extensions": "Library custom_op",
        registers: "register_fake register_autograd",
        _custom: "define",
    },
    "torch._custom_ops": {},
    "torch.utils.cpp_extension": {_custom: "load load_inline CppExtension CUDAExtension", _none: "CUDA_HOME"},
    "torch._C": {
        "_compat.extensions": "DispatchKey DispatchKeySet",
        "_ops.publishing": (
            "DisableTorchFunction=without_overrides DisableTorchFunctionSubclass=without_overrides "
            "_disabled_torch_function_impl=no_override"
        ),
        _false: "_are_functorch_transforms_active",
        constant(type): "_TensorMeta",
        _torch: "_VariableFunctionsClass",  # where pickles find `torch.tanh`
        no_effect: (
            "_log_api_usage_once _get_tracing_state _jit_set_profiling_executor _jit_set_profiling_mode "
            "_jit_override_can_fuse_on_cpu _jit_override_can_fuse_on_gpu _jit_set_texpr_fuser_enabled"
        ),
    },
    "torch._C._nn": {
        "nn.functional": "avg_pool2d avg_pool3d gelu linear log_sigmoid=logsigmoid softplus softshrink",
        "_compat.small": "_parse_to",
    },
    # Helpers
    "torch.nn.common_types": {
        "_compat.small": " ".join([
            *(f"_size_{rank}_t=size_t" for rank in ("any", 1, 2, 3, 4, 5, 6, "any_opt", "2_opt", "3_opt")),
            *(f"_ratio_{rank}_t=ratio_t" for rank in ("any", 2, 3)),
        ]),
    },
    "torch.overrides": {
        "_ops.publishing": "handle_torch_function has_torch_function",
        "_compat.small": "has_torch_function_unary=has_torch_function_variadic has_torch_function_variadic",
        _modes: "TorchFunctionMode",
    },
    "torch.return_types": {
        "_ops.order": "cummax=Picked kthvalue=Picked max=Picked median=Picked min=Picked sort=Picked topk=Picked"
    },
    "torch.types": {"_compat.small": "Device Number _size=Shape", "": "_device=device _dtype=dtype"},
    "torch.nn.parameter": {_false: "is_lazy", _lazy: "UninitializedParameter UninitializedBuffer"},
    "torch.nn.modules.module": {
        "nn.modules._loading": "_IncompatibleKeys=IncompatibleKeys _WrappedHook",
        constant("_extra_state"): "_EXTRA_STATE_KEY_SUFFIX",
    },
    "torch.nn.utils.weight_norm": {"_compat.layers": "WeightNorm"},
    "torch.nn.utils.spectral_norm": {
        "_compat.layers": "SpectralNorm SpectralNormStateDictHook SpectralNormLoadStateDictPreHook"
    },
    "torch.nn.modules.utils": {"_compat.small": "consume_prefix_in_state_dict_if_present"},
    "torch.linalg": {"_compat.small": "inv_ex"},
    "torch.utils.dlpack": {"": "from_dlpack to_dlpack=Tensor.__dlpack__"},
    "torch.nn.parallel": {"_compat.small": "data_parallel"},
    "torch.utils.hooks": {"nn.modules._calling": "RemovableHandle=HookHandle"},
    "torch.utils._pytree": {
        "_compat.pytree": (
            "LeafSpec=TreeSpec PyTree SUPPORTED_NODES TreeSpec _get_node_type register_pytree_node tree_flatten "
            "tree_leaves tree_map tree_map_only tree_unflatten"
        ),
        unsupported("use tree_flatten, which gives no keys"): "_dict_flatten_with_keys",
    },
    "torch.utils.data._utils": {},
    "torch.utils.data._utils.collate": {
        "utils.data": "default_collate default_convert",
        "utils.data._collate": "collate_tensor_fn default_collate_fn_map",
        constant(re.compile("[SaUO]")): "np_str_obj_array_pattern",  # NumPy's codes for text and objects
    },
    "torch.utils.data.dataloader": {
        "utils.data": "default_collate Dataset Sampler",
        unsupported("iterate over the DataLoader"): "_BaseDataLoaderIter _MultiProcessingDataLoaderIter",
    },
    "torch.random": {
        "": "default_generator manual_seed seed initial_seed get_rng_state set_rng_state",
        "_compat.small": "fork_rng",
    },
    "torch.special": {
        "": "erf erfc erfinv exp2 expit=sigmoid expm1 gammaln=lgamma log1p log_softmax logit logsumexp softmax xlogy"
    },
    "torch.testing": {"_compat.small": "assert_close"},
    # What microdl cannot do, but libraries import
    "torch.ao": {},
    "torch.ao.quantization": _QUANTIZATION,
    "torch.quantization": _QUANTIZATION,
    "torch.fft": {_complex: "fft ifft fft2 ifft2 fftn ifftn rfft irfft rfft2 irfft2 rfftn irfftn fftshift ifftshift"},
    "torch.distributed": {
        choices("GLOO MPI NCCL"): "Backend",
        _false: "is_gloo_available is_nccl_available is_torchelastic_launched",
        "distributed": "is_mpi_available=is_available",
        _sharded: "ProcessGroup all_to_all_single get_process_group_ranks new_group",
    },
    "torch.distributed.algorithms": {},
    "torch.distributed.algorithms.join": {_sharded: "Join"},
    "torch.distributed.constants": {constant(datetime.timedelta(minutes=30)): "default_pg_timeout"},
    "torch.distributed.optim": {_sharded: "ZeroRedundancyOptimizer"},
    "torch.distributed.tensor": {_sharded: "DTensor distribute_tensor", "_compat.small": "Partial Replicate Shard"},
    "torch.distributed.tensor._utils": {_sharded: "compute_local_shape_and_global_offset"},
    "torch.distributed.tensor.placement_types": {_sharded: "_StridedShard", "_compat.small": "Partial Replicate Shard"},
    "torch.distributed._functional_collectives": {_sharded: "all_to_all_single_autograd wait_tensor"},
    "torch.distributed._composable": {},
    "torch.distributed._composable.fsdp": {_sharded: "fully_shard"},
    "torch.distributed.device_mesh": {_sharded: "DeviceMesh"},
    "torch.distributed.fsdp": {_sharded: "CPUOffloadPolicy MixedPrecisionPolicy"},
    "torch.distributions.constraints": {},
    "torch.distributions": {unsupported("it has only the commonest distributions"): "LogisticNormal"},
    "torch.utils.flop_counter": {unsupported("use microdl.summary"): "FlopCounterMode"},
    "torch.nn.utils.prune": {
        unsupported("multiply the weight by a mask, with nn.utils.parametrize"): (
            "BasePruningMethod L1Unstructured LnStructured RandomStructured RandomUnstructured global_unstructured "
            "l1_unstructured ln_structured random_structured random_unstructured"
        ),
    },
    "torch.utils._python_dispatch": {_modes: "TorchDispatchMode", _false: "is_traceable_wrapper_subclass"},
    "torch.cuda": {
        _streams: "Stream StreamContext stream current_stream CUDAGraph graph",
        _false: "is_current_stream_capturing",
    },
    "torch.xpu": {_false: "is_available", answers(0): "device_count"},
    # Where torchvision is not installed
    "torchvision": {"_compat.small": "__version__=torchvision_version"},
    "torchvision.datasets": {unsupported("pip install --no-deps torchvision"): "KMNIST"},
    "torchvision.ops": {"_compat.layers": "FrozenBatchNorm2d"},
    "torchvision.ops.misc": {"_compat.layers": "FrozenBatchNorm2d"},
}  # fmt: skip

MODULES = {*HOMES, *_ADDED}


@functools.cache
def listed(path: str) -> dict[str, tuple[Any, str]]:
    """The names that are added to a module, each with where it comes from and its name there."""
    parent = path.rpartition(".")[0].replace("torchvision", "vision").removeprefix("torch.")
    table = {parent: HOMES.get(path, ""), **_ADDED.get(path, {})}
    entries = [(origin, *entry.partition("=")) for origin, each in table.items() for entry in each.split()]
    return {name: (origin, other or name) for origin, name, _, other in entries}


def provide(path: str, name: str) -> Any:
    """The value of a listed name."""
    origin, original = listed(path)[name]
    if callable(origin):
        return origin(f"{path}.{name}")
    return operator.attrgetter(original)(importlib.import_module(f"microdl.{origin}".rstrip(".")))
