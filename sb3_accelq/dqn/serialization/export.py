"""Export of the greedy policy as one ONNX graph, from raw observations to actions."""

import copy
import json
import logging
import math
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
import onnxscript
import torch as th
from onnx.reference import ReferenceEvaluator
from onnx.version_converter import ConvertError, convert_version
from torch import nn

from sb3_accelq.dqn.networks.history import HistoryEncoder
from sb3_accelq.dqn.networks.q_network import ExtendedQNetwork
from sb3_accelq.dqn.networks.value_heads import ValueHead
from sb3_accelq.dqn.serialization.inputs import Inputs
from sb3_accelq.spaces.tree import build_tree, get_leaves

_MASK_INPUT, _STATE_INPUT, _OUTPUTS = "action_masks", "state", ("action", "q", "invalid", "next_state")
_TORCH_OPSET = 18  # the oldest that torch's exporter implements
_OPERATORS: Any = onnxscript.opset18  # its annotations omit the conversion of Python constants
_MIN_OPSET = 13
_RELATIVE_TOLERANCE = 1e-3
_CONVERSION_ERRORS = RuntimeError, ConvertError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError


def to_onnx(
    network: nn.Module,
    head: ValueHead,
    inputs: Inputs,
    masked: bool,
    mask_key: str | None = None,
    history: HistoryEncoder | None = None,
) -> bytes:
    """Export a Q-network with its preprocessing and greedy action selection, and verify the result against torch.

    The outputs are ``action``, ``q`` and ``invalid``. Dict keys name the inputs. If a key equals the name of an output
    or of another input, that name gets a trailing underscore. A table's column names become the metadata entry
    ``columns``, as JSON.

    :param network: Q-network from observations to Q-values of shape (batch_size, n_outputs)
    :param head: the network's head, which selects the greedy action
    :param inputs: shapes and dtypes of the raw observations, and the preprocessing stages of the VecEnv wrappers
    :param masked: whether to add the boolean input ``action_masks`` of shape (batch_size, mask_width)
    :param mask_key: key of the Dict observation that holds the action mask, which then replaces ``action_masks``
    :param history: a recurrent policy's encoder, which adds the last input ``state`` and the last output ``next_state``
    :return: the serialized ONNX model
    """
    for kind, wrapper_name, *_ in inputs["stages"]:
        if kind == "unknown":
            raise ValueError(f"Cannot export through {wrapper_name}: VecNormalize must be the outermost VecEnv wrapper")
    if mask_key is not None and mask_key not in inputs["raw"]:
        raise ValueError(f"mask_key must be one of the observation keys {list(inputs['raw'])}, got {mask_key!r}")
    has_mask_input = masked and mask_key is None
    own_inputs = [_MASK_INPUT] * has_mask_input + [_STATE_INPUT] * bool(history)
    names = _choose_names(list(inputs["raw"]), [*own_inputs, *_OUTPUTS[: 3 + bool(history)]])
    metadata = _describe_columns(inputs["columns"]) if inputs.get("columns") else {}
    policy = _GreedyPolicy(copy.deepcopy(network).cpu(), head, inputs, mask_key, history).eval()
    # The check uses another batch size than the trace, to detect a batch size that became a constant.
    model = _trace_policy(policy, _sample_inputs(policy, inputs, has_mask_input, batch_size=2))
    examples = _sample_inputs(policy, inputs, has_mask_input, batch_size=3)
    for opset in range(_MIN_OPSET, _TORCH_OPSET):  # only custom modules need more than the first
        with suppress(*_CONVERSION_ERRORS):
            return _finalize_model(_convert_opset(model, opset), names, metadata, policy, examples)
    return _finalize_model(model, names, metadata, policy, examples)


class _GreedyPolicy(nn.Module):
    """The computation of the exported graph. It takes the observation's leaves, then the optional mask and state."""

    def __init__(
        self, network: nn.Module, head: ValueHead, inputs: Inputs, mask_key: str | None, history: HistoryEncoder | None
    ) -> None:
        super().__init__()
        self.network, self.head, self.encoder, self.mask_key = network, head, head.action_encoder, mask_key
        self.keys, self.stages, self.history = list(inputs["raw"]), inputs["stages"], history

    def forward(self, tensors: list[th.Tensor]) -> tuple[th.Tensor, ...]:
        leaves = dict(zip(self.keys, tensors, strict=False))
        for kind, key, *statistics in self.stages:
            leaves[key] = (
                leaves[key].permute(0, 3, 1, 2) if kind == "transpose" else _normalize(leaves[key], *statistics)
            )
        observations, masks = build_tree(leaves), self.encode_masks(tensors)
        if self.history:
            observations, stack = self.history.observe(observations, tensors[-1])
        if isinstance(self.network, ExtendedQNetwork):
            q_values, scores = self.network.compute_values_and_scores(observations)
        else:
            q_values = scores = self.network(observations)
        # The raw inputs are tested, because normalization clips infinity. A comparison with NaN is false.
        faults = [~(tensor.abs() < math.inf) for tensor in (*tensors, q_values) if tensor.is_floating_point()]
        if masks is not None:
            faults += [
                ~_reduce_any(masks[:, start:stop]) for start, stop in pairwise(self.encoder.branch_offsets.tolist())
            ]
        is_invalid = _reduce_any(th.stack([_reduce_any(fault) for fault in faults], 1))
        outputs = self.head.select_greedy(scores, masks), q_values, is_invalid
        return (*outputs, self.history.advance(stack, outputs[0])) if self.history else outputs

    def encode_masks(self, tensors: list[th.Tensor]) -> th.Tensor | None:
        if self.mask_key is not None:  # in a frame stack, the newest mask is the last
            masks = tensors[self.keys.index(self.mask_key)].flatten(1)[:, -self.encoder.mask_width :]
            masks = masks.float() > 0
            return self.encoder.combine_masks(masks | ~_reduce_any(masks)[:, None])  # as in predict, zeros allow all
        has_mask_input = len(tensors) > len(self.keys) + bool(self.history)
        return self.encoder.combine_masks(tensors[len(self.keys)]) if has_mask_input else None


def _reduce_any(flags: th.Tensor) -> th.Tensor:
    """Reduce a boolean tensor to shape (batch_size,). ONNX has no boolean reduction before opset 20."""
    return flags if flags.ndim == 1 else flags.float().sum(tuple(range(1, flags.ndim))) > 0


def _normalize(
    stack: th.Tensor, mean: np.ndarray, deviation: np.ndarray, clip: float, frame_count: int, axis: int
) -> th.Tensor:
    """Apply VecNormalize to each frame. The zero padding that VecFrameStack adds at an episode's start stays zero."""
    axis, frames, magnitude = 1 if axis == 0 else -1, [], th.zeros(())
    for index in range(frame_count):
        frame = stack.double()
        if frame_count > 1:
            frame_size = stack.shape[axis] // frame_count
            frame = frame.narrow(axis, index * frame_size, frame_size)
        normalized = ((frame - th.tensor(mean)) / th.tensor(deviation)).float().clamp(-clip, clip)
        if index < frame_count - 1:
            magnitude = magnitude + frame.abs().float().sum(tuple(range(1, frame.ndim)), keepdim=True)
            normalized = normalized * (magnitude > 0)
        frames.append(normalized)
    return th.cat(frames, axis) if frame_count > 1 else frames[0]


def _choose_names(keys: list[str | None], own_names: list[str]) -> list[str]:
    """Return the names of the inputs, then of the outputs. ONNX has one namespace for both."""
    names = ["obs" if key is None else key for key in keys]
    for name in names:
        if not isinstance(name, str) or not re.fullmatch("[^\0\ud800-\udfff]+", name):
            raise ValueError(f"Cannot export the Dict key {name!r}: an ONNX name is non-empty UTF-8 text without NUL")
    for name in own_names:
        while name in names:
            name += "_"
        names.append(name)
    return names


def _describe_columns(columns: dict[str, Any]) -> dict[str, str]:
    observations = [column | {"input": column["input"] or "obs"} for column in columns["observations"]]
    return {"columns": json.dumps(columns | {"observations": observations}, ensure_ascii=False, default=str)}


def _sample_inputs(policy: _GreedyPolicy, inputs: Inputs, has_mask_input: bool, batch_size: int) -> list[th.Tensor]:
    """Sample raw observations and masks, without advancing any of the model's random number generators."""
    subspaces, arrays = get_leaves(copy.deepcopy((policy.history or policy.network).observation_space)), []
    masks = np.random.default_rng(0).random((batch_size, policy.encoder.mask_width)) < 0.7
    for key, (shape, dtype) in inputs["raw"].items():
        if key is not None and key == policy.mask_key:
            values = np.resize(masks, (batch_size, *shape))
        else:
            subspaces[key].seed(0)
            values = np.stack([subspaces[key].sample() for _ in range(batch_size)])
            values = values.clip(-1e4, 1e4) if values.dtype.kind == "f" else values  # wide bounds would overflow
            values = np.moveaxis(values, 1, -1) if values.shape[1:] != tuple(shape) else values
        arrays.append(np.ascontiguousarray(values, dtype))
    arrays += [masks] * has_mask_input
    if policy.history:
        arrays.append(np.random.default_rng(0).random((batch_size, policy.history.state_size), np.float32))
    return [th.from_numpy(array) for array in arrays]


def _trace_policy(policy: _GreedyPolicy, examples: list[th.Tensor]) -> onnx.ModelProto:
    batch = th.export.Dim("batch")
    translations: dict[Any, Callable[..., Any]] = {
        th.ops.aten.layer_norm.default: _translate_layer_norm,
        th.ops.aten.split.Tensor: _translate_split,
    }
    logger = logging.getLogger("torch.onnx")  # it warns about torchvision and about torch's own deprecations
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = th.onnx.export(
                policy,
                (examples,),
                dynamic_shapes=([{0: batch} for _ in examples],),
                opset_version=_TORCH_OPSET,
                custom_translation_table=translations,
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(previous_level)
    assert program is not None
    return program.model_proto


def _translate_layer_norm(
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    """Express ``aten.layer_norm`` in elementary operators, because LayerNormalization needs opset 17."""
    axes = _OPERATORS.Constant(value_ints=list(range(-len(normalized_shape), 0)))
    centered = _OPERATORS.Sub(input, _OPERATORS.ReduceMean(input, axes))
    variance = _OPERATORS.ReduceMean(_OPERATORS.Mul(centered, centered), axes)
    output = _OPERATORS.Div(centered, _OPERATORS.Sqrt(_OPERATORS.Add(variance, eps)))
    output = output if weight is None else _OPERATORS.Mul(output, weight)
    return output if bias is None else _OPERATORS.Add(output, bias)


def _translate_split(self: Any, split_size: int, dim: int = 0) -> Any:
    """Express ``aten.split`` as slices, because ONNX cannot convert Split from opset 18."""
    starts = range(0, self.shape[dim], split_size)
    return [_OPERATORS.Slice(self, [start], [start + split_size], [dim]) for start in starts]


def _convert_opset(traced: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    model = copy.deepcopy(traced)
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        # Torch sets this on Reshape. It needs opset 14, and affects only empty tensors.
        if attribute.name == "allowzero":
            attribute.i = 0
    return convert_version(model, opset)


def _finalize_model(
    traced: onnx.ModelProto,
    names: list[str],
    metadata: dict[str, str],
    policy: _GreedyPolicy,
    examples: list[th.Tensor],
) -> bytes:
    """Apply the public names, replace torch's metadata, then verify and serialize the model."""
    model = onnx.helper.make_model_gen_version(
        traced.graph, opset_imports=traced.opset_import, functions=traced.functions, producer_name="sb3_accelq"
    )
    interface = [*model.graph.input, *model.graph.output]
    prefix = "_" * max(len(name) - len(name.lstrip("_")) + 1 for name in names)  # no public name starts with it
    public_names = {value.name: name for value, name in zip(interface, names, strict=True)} | {"": ""}
    _clean_graph(model.graph, lambda name: public_names.get(name, prefix + name))
    onnx.helper.set_model_props(model, metadata)
    _verify_model(model, policy, examples)
    return model.SerializeToString()


def _clean_graph(graph: onnx.GraphProto, rename: Callable[[str], str]) -> None:
    """Rename each value, and clear the metadata, in which torch records stack traces with local paths."""
    graph.ClearField("value_info")
    values = [*graph.input, *graph.output, *graph.initializer]
    for message in (graph, *graph.node, *values):
        message.ClearField("doc_string")
        message.ClearField("metadata_props")
    for value in values:
        value.name = rename(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = list(map(rename, node.input)), list(map(rename, node.output))
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _clean_graph(attribute.g, rename)


def _verify_model(model: onnx.ModelProto, policy: _GreedyPolicy, examples: list[th.Tensor]) -> None:
    """Raise unless the model is valid ONNX and reproduces the outputs of ``policy``."""
    onnx.checker.check_model(model, full_check=True)
    feeds = {value.name: tensor.numpy() for value, tensor in zip(model.graph.input, examples, strict=True)}
    with np.errstate(all="ignore"), th.no_grad():
        outputs: Any = ReferenceEvaluator(model).run(None, feeds)
        action, q_values, is_invalid, *states = policy(examples)
    own_action = action.numpy()
    if policy.encoder.is_continuous:
        space: Any = policy.encoder.space
        action_tolerance = 10 * _RELATIVE_TOLERANCE * float(np.max(space.high - space.low))
    else:  # the action is derived from the graph's own Q-values, because rounding can reorder near ties
        action, action_tolerance = policy.head.select_greedy(th.tensor(outputs[1]), policy.encode_masks(examples)), 0
    q_tolerance = _RELATIVE_TOLERANCE * max(q_values.nan_to_num(0, 0, 0).abs().max().item(), 0.01)
    tolerances = [action_tolerance, q_tolerance, 0]
    if states and np.allclose(outputs[0], own_action):  # the next state holds the action
        tolerances.append(_RELATIVE_TOLERANCE * states[0].abs().max().item())
    checks = zip(_OUTPUTS, outputs, (action, q_values, is_invalid, *states), tolerances, strict=False)
    for name, actual, expected, tolerance in checks:
        if actual.shape != expected.shape or not np.allclose(actual, expected.numpy(), 0, tolerance, equal_nan=True):
            raise RuntimeError(f"The ONNX output {name!r} differs from torch: expected {expected}, got {actual}")
