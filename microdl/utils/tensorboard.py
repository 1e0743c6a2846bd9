"""Writing files for TensorBoard, with the interface of `torch.utils.tensorboard`. tensorboardX does the writing."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from microdl._engine import Observer, no_grad, switched
from microdl._tensor import Tensor
from microdl._tree import leaves_of
from microdl.nn.modules.module import Module

__all__ = ["SummaryWriter"]

_Step = int | None
_Time = float | None


def _tensorboardx() -> Any:
    try:
        import tensorboardX
    except ImportError as error:
        raise ImportError("writing for TensorBoard needs tensorboardX: pip install tensorboardX") from error
    return tensorboardX


class SummaryWriter:
    """Writes events to `log_dir`, by default "runs/" with the date, the host and `comment`.

    TensorBoard hides the events from `purge_step` on that earlier writers left there. Tensors may be on any device.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        self._options = {"max_queue": max_queue, "flush_secs": flush_secs}
        self.log_dir = os.path.expanduser(log_dir) if log_dir else ""
        self.filename_suffix = filename_suffix
        self._open: Any = None
        self.log_dir = self._writer(comment=comment, purge_step=purge_step).logdir

    def get_logdir(self) -> str:
        """The folder of the event files."""
        return self.log_dir

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: _Step = None, walltime: _Time = None, new_style: bool = False,
        double_precision: bool = False,
    ) -> None:  # fmt: skip
        """A point of a curve. TensorBoard shows both styles alike, so `new_style` changes nothing."""
        if double_precision:
            raise NotImplementedError("add_scalar writes float32, so double_precision=True is not supported")
        self._add("scalar", tag, scalar_value, global_step, walltime)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: _Step = None, walltime: _Time = None
    ) -> None:
        """A point on each of several curves in one chart."""
        self._add("scalars", main_tag, dict(tag_scalar_dict), global_step, walltime)

    def add_histogram(
        self, tag: str, values: Any, global_step: _Step = None, bins: Any = "tensorflow", walltime: _Time = None,
        max_bins: int | None = None,
    ) -> None:  # fmt: skip
        """The distribution of `values`."""
        self._add("histogram", tag, values, global_step, bins, walltime, max_bins)

    def add_image(
        self, tag: str, img_tensor: Any, global_step: _Step = None, walltime: _Time = None, dataformats: str = "CHW"
    ) -> None:
        """A picture of floats from 0 to 1, or of bytes."""
        self._add("image", tag, img_tensor, global_step, walltime, dataformats)

    def add_images(
        self, tag: str, img_tensor: Any, global_step: _Step = None, walltime: _Time = None, dataformats: str = "NCHW"
    ) -> None:
        """A batch of pictures, as a grid."""
        self._add("images", tag, img_tensor, global_step, walltime, dataformats)

    def add_image_with_boxes(
        self, tag: str, img_tensor: Any, box_tensor: Any, global_step: _Step = None, walltime: _Time = None,
        rescale: float = 1, dataformats: str = "CHW", labels: Sequence[str] | None = None,
    ) -> None:  # fmt: skip
        """A picture with boxes (N, 4) of left, top, right and bottom."""
        self._add(
            "image_with_boxes", tag, img_tensor, box_tensor, global_step, walltime, dataformats, labels, rescale=rescale
        )

    def add_figure(
        self, tag: str, figure: Any, global_step: _Step = None, close: bool = True, walltime: _Time = None
    ) -> None:
        """A matplotlib figure, or a list of them."""
        self._add("figure", tag, figure, global_step, close, walltime)

    def add_video(
        self, tag: str, vid_tensor: Any, global_step: _Step = None, fps: int = 4, walltime: _Time = None
    ) -> None:
        """Clips (N, T, C, H, W). Needs moviepy."""
        self._add("video", tag, vid_tensor, global_step, fps, walltime)

    def add_audio(
        self, tag: str, snd_tensor: Any, global_step: _Step = None, sample_rate: int = 44100, walltime: _Time = None
    ) -> None:
        """A sound of values from -1 to 1. Needs soundfile."""
        self._add("audio", tag, _as_arrays(snd_tensor).reshape(-1), global_step, sample_rate, walltime)

    def add_text(self, tag: str, text_string: str, global_step: _Step = None, walltime: _Time = None) -> None:
        """A text, in Markdown."""
        self._add("text", tag, text_string, global_step, walltime)

    def add_embedding(
        self, mat: Any, metadata: Any = None, label_img: Any = None, global_step: _Step = None, tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:  # fmt: skip
        """Vectors (N, D) for the projector, with a label and a square picture for each if given."""
        self._add("embedding", mat, metadata, label_img, global_step, tag, metadata_header)

    def add_pr_curve(
        self, tag: str, labels: Any, predictions: Any, global_step: _Step = None, num_thresholds: int = 127,
        weights: Any = None, walltime: _Time = None,
    ) -> None:  # fmt: skip
        """Precision against recall, for yes-or-no `labels` and the probabilities of a yes."""
        self._add("pr_curve", tag, labels, predictions, global_step, num_thresholds, weights, walltime)

    def add_mesh(
        self, tag: str, vertices: Any, colors: Any = None, faces: Any = None, config_dict: Any = None,
        global_step: _Step = None, walltime: _Time = None,
    ) -> None:  # fmt: skip
        """Points or triangles in three dimensions."""
        self._add("mesh", tag, vertices, colors, faces, config_dict, global_step, walltime)

    def add_custom_scalars(self, layout: Mapping[str, Any]) -> None:
        """Charts that gather several tags."""
        self._add("custom_scalars", layout)

    def add_hparams(
        self, hparam_dict: Mapping[str, Any], metric_dict: Mapping[str, Any], hparam_domain_discrete: Any = None,
        run_name: str | None = None, global_step: _Step = None,
    ) -> None:  # fmt: skip
        """A run's settings and results, for the table that compares runs."""
        if hparam_domain_discrete is not None:
            raise NotImplementedError("add_hparams does not support hparam_domain_discrete")
        given = {name: value for name, value in hparam_dict.items() if value is not None}
        settings = {name: value.item() if isinstance(value, Tensor) else value for name, value in given.items()}
        self._add("hparams", settings, dict(metric_dict), run_name, global_step)

    def add_graph(
        self, model: Module, input_to_model: Any = None, verbose: bool = False, use_strict_trace: bool = True
    ) -> None:
        """The ops that the model runs on this input, or tuple of inputs, in eval mode, grouped by layer."""
        from tensorboardX.proto import event_pb2, graph_pb2

        graph = graph_pb2.GraphDef(versions={"producer": 22})
        for name, kind, inputs, shape in _GraphReader(model).nodes(input_to_model):
            node = graph.node.add(name=name, op=kind, input=inputs)
            node.attr["_output_shapes"].list.shape.add(dim=[{"size": size} for size in shape])
        if verbose:
            print(graph)
        self._writer().file_writer.add_event(event_pb2.Event(graph_def=graph.SerializeToString()))

    def flush(self) -> None:
        """Return when all events so far are in the files."""
        for writer in self._open.all_writers.values() if self._open is not None else ():
            # tensorboardX's own `flush` leaves behind whatever its thread has not yet taken from the queue.
            events = writer.event_writer
            events._worker.stop()
            events.flush()
            events._closed = True
            events.reopen()

    def close(self) -> None:
        """Write all events and close the files. A later event opens a new one."""
        if self._open is not None:
            atexit.unregister(self.close)
            self._open.close()
            self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _writer(self, **options: Any) -> Any:
        if self._open is None:
            # tensorboardX names a file by the second, and would overwrite that of another writer.
            suffix = f".{time.time_ns()}.{os.getpid()}{self.filename_suffix}"
            self._open = _tensorboardx().SummaryWriter(self.log_dir, filename_suffix=suffix, **self._options, **options)
            atexit.register(self.close)
        return self._open

    def _add(self, kind: str, *arguments: Any, **options: Any) -> None:
        getattr(self._writer(), f"add_{kind}")(*map(_as_arrays, arguments), **options)


def _as_arrays(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() and value.element_size() < 4 else value.clone()).numpy()
    if isinstance(value, dict):
        return {key: _as_arrays(item) for key, item in value.items()}
    return [_as_arrays(item) for item in value] if isinstance(value, list) else value


class _GraphReader(Observer):
    """Lists a model's ops as (name, kind, names of the inputs, shape)."""

    def __init__(self, model: Module) -> None:
        self._model, self._scopes = model, [type(model).__name__]
        self._paths = {id(layer): self._path(name) for name, layer in model.named_modules()}
        self._nodes: list[tuple[str, str, list[str], Sequence[int]]] = []
        self._names: dict[int, tuple[str, Tensor]] = {}  # holding a tensor keeps its id from being used again

    def nodes(self, given: Any) -> list[tuple[str, str, list[str], Sequence[int]]]:
        inputs = given if isinstance(given, list | tuple) else [given]
        for number, tensor in enumerate(each for each in leaves_of(inputs) if isinstance(each, Tensor)):
            self._note(f"input_{number}", "input", [], [tensor])
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            self._note(self._path(name), "parameter", [], [tensor])
        modes = [(layer, layer.training) for layer in self._model.modules()]
        try:
            self._model.eval()
            with no_grad(), switched(observer=self):
                self._model(*inputs)
        finally:
            for layer, training in modes:
                layer.train(training)
        return self._nodes

    def module(self, module: Any, args: tuple[Any, ...], proceed: Callable[[], Any]) -> Any:
        self._scopes.append(self._paths.get(id(module), self._scopes[-1]))
        try:
            return proceed()
        finally:
            self._scopes.pop()

    def op(self, op: Any, args: tuple[Any, ...], proceed: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        with switched(observer=None):
            results = proceed()
        inputs = [self._names[id(each)][0] for each in leaves_of(args) if id(each) in self._names]
        self._note(f"{self._scopes[-1]}/{op.name}_{len(self._nodes)}", op.name, inputs, results)
        return results

    def _path(self, name: str) -> str:
        return "/".join(filter(None, [type(self._model).__name__, *name.split(".")]))

    def _note(self, name: str, kind: str, inputs: list[str], results: Sequence[Tensor]) -> None:
        self._nodes.append((name, kind, inputs, tuple(results[0].shape) if results else ()))
        self._names |= {id(result): (name, result) for result in results}
