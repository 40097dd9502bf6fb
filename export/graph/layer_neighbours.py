"""Moving the small nodes around a layer node into its attributes.

Exporters surround a layer with nodes that transpose, reshape, make masks and make zero states. On a
single frame those take longer than the layer itself.
"""

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.editing import Editor, prune, replace, rewire
from trtrnn.export.graph.layers import (
    Layout,
    PaddingForm,
    named_attributes,
    named_inputs,
    port_index,
    set_attribute,
)
from trtrnn.export.graph.queries import constant, is_onnx_op, is_zeros
from trtrnn.native import core

# An output's axes are written with a letter for each of time, batch, directions and units. An axis
# that merges several has all their letters, and one that has none is of size 1.
_Axes = tuple[str, ...]
_LAYOUTS: dict[Layout, _Axes] = {
    Layout.TIME_FIRST: ("t", "b", "du"),
    Layout.BATCH_FIRST: ("b", "t", "du"),
    Layout.BY_DIRECTION: ("t", "d", "b", "u"),
}
_BOTH_DIRECTIONS = 2


def absorb_neighbours(g: Editor, layer: ir.Node) -> None:
    g.before(layer)
    _absorb_zero_states(g, layer)
    _absorb_zeroed_padding(layer)
    _absorb_mask(g, layer)
    _absorb_input_layout(layer)
    _absorb_output_layout(g, layer)


def _operands(value: ir.Value | None, *op_types: str) -> list[ir.Value | None]:
    """Return the inputs of the node that makes the value, or none if it is no such operator."""
    node = value and value.producer()
    return list(node.inputs) if node and is_onnx_op(node, *op_types) else []


def _equals(value: ir.Value | None, *options: object) -> bool:
    return (array := constant(value)) is not None and array.size < 4 and array.tolist() in options


def _is_swap(node: ir.Node | None, perm: tuple[int, ...] = (1, 0, 2)) -> bool:
    return bool(
        node
        and is_onnx_op(node, "Transpose")
        and tuple(node.attributes.get_ints("perm", ())) == perm
    )


def _absorb_zero_states(g: Editor, layer: ir.Node) -> None:
    """Replace zeros that were expanded to the batch with one row of them, which broadcasts."""
    op, inputs, attributes = (
        core().layers[layer.op_type],
        named_inputs(layer),
        named_attributes(layer),
    )
    rules, _ = op.rules(tuple((attributes | {"input_size": 1}).values()))
    bias = g.evaluate(inputs.get("bias_ih") or inputs["bias"])
    for name in {"h0", "c0"} & inputs.keys():
        if bias is not None and inputs[name].producer() and is_zeros(inputs[name]):
            index = port_index(layer, name)
            zeros = np.zeros(rules[index].placeholder_shape(()), bias.dtype)
            rewire(layer, index, g.shared_weight(zeros, "zeros"))


def _absorb_zeroed_padding(layer: ir.Node) -> None:
    """Skip a Where that zeroes the input's padded steps, which the layer never reads."""
    inputs, attributes = named_inputs(layer), named_attributes(layer)
    if attributes["padding_form"] != PaddingForm.MASK or not _operands(inputs["padding"], "Cast"):
        return
    if not (chosen := _operands(inputs["input"], "Where")):
        return
    condition, fill, x = chosen
    mask, *axes = _operands(condition, "Unsqueeze") or [None]
    if attributes["batch_first"]:
        mask = (
            _operands(mask, "Transpose")[0] if mask and _is_swap(mask.producer(), (1, 0)) else None
        )
    is_padding = mask is _operands(inputs["padding"], "Cast")[0] and _equals(axes[0], [2], [-1])
    # The Where must not have broadcast x.
    if is_padding and _equals(fill, 0) and x and x.shape and x.shape == inputs["input"].shape:
        _replace_input(layer, x)


def _absorb_mask(g: Editor, layer: ir.Node) -> None:
    """Take the lengths in place of the mask `arange(time)[:, None] >= lengths`."""
    inputs, attributes = named_inputs(layer), named_attributes(layer)
    [beyond] = _operands(inputs["padding"], "Cast") or [None]
    column, lengths = _operands(beyond, "GreaterOrEqual") or [None, None]
    steps, *axes = _operands(column, "Unsqueeze") or [None]
    start, count, stride = _operands(steps, "Range") or [None] * 3
    if not (_equals(start, 0) and _equals(stride, 1) and _equals(axes[0], [1], [-1])):
        return
    # A mask may broadcast along either axis, and lengths may not.
    x, time_axis = inputs["input"], attributes["batch_first"]
    if attributes["padding_form"] != PaddingForm.MASK or not (x.shape and beyond and lengths):
        return
    sizes = x.shape[time_axis], x.shape[1 - time_axis]
    if not (_has_shape(beyond, *sizes) and _has_shape(lengths, sizes[1])):
        return
    # The layer itself holds the lengths between 0 and the number of steps.
    while (bounds := _operands(lengths, "Min", "Clip")) and len(bounds) == 2:
        if not (bounds[1] is count if _operands(lengths, "Min") else _equals(bounds[1], 0)):
            break
        lengths = bounds[0]
    assert lengths is not None
    if (
        (source := _operands(lengths, "Cast"))
        and source[0]
        and source[0].dtype == ir.DataType.INT32
    ):
        lengths = source[0]
    if lengths.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return
    if lengths.dtype == ir.DataType.INT64:
        # A cast alone would wrap a huge length around.
        ends = (g.weight(np.array(n, np.int64)) for n in (0, 2**31 - 1))
        lengths = g("Cast", g("Clip", lengths, *ends), to=int(ir.DataType.INT32))
    rewire(layer, port_index(layer, "padding"), lengths)
    set_attribute(layer, "padding_form", PaddingForm.LENGTHS)


def _has_shape(value: ir.Value, *sizes: int | ir.SymbolicDim) -> bool:
    known = all(isinstance(size, int) or size.value is not None for size in sizes)
    return known and value.shape is not None and tuple(value.shape) == sizes


def _replace_input(layer: ir.Node, x: ir.Value) -> None:
    """Replace the input, which an SRU may also take as its skip connection."""
    old = layer.inputs[0]
    for index, value in enumerate(layer.inputs):
        if value is old:
            rewire(layer, index, x)


def _absorb_input_layout(layer: ir.Node) -> None:
    inputs = named_inputs(layer)
    x = inputs["input"]
    # These inputs have the order of axes of `input`, so they must be it, or broadcast along both.
    others = [inputs[name] for name in ("x", "forget_scale") if inputs.get(name, x) is not x]
    arrays = map(constant, others)
    if _is_swap(x.producer()) and all(a is not None and a.shape[:2] == (1, 1) for a in arrays):
        [source] = _operands(x, "Transpose")
        assert source is not None
        if x.dtype:
            source.dtype = x.dtype
        _replace_input(layer, source)
        set_attribute(layer, "batch_first", not named_attributes(layer)["batch_first"])


def _absorb_output_layout(g: Editor, layer: ir.Node) -> None:
    """Follow the nodes that only rearrange the output, as far as a layout can stand for them."""
    attributes, output = named_attributes(layer), layer.outputs[0]
    directions = 2 if attributes["direction"] == _BOTH_DIRECTIONS else 1
    size = attributes.get("proj_size") or attributes["hidden_size"]
    layouts = {
        tuple(axis.replace("d", "") if directions == 1 else axis for axis in axes): layout
        for layout, axes in _LAYOUTS.items()
        if layout != Layout.BY_DIRECTION or "weight_hh" in named_inputs(layer)
    }
    axes: _Axes | None = next(a for a in layouts if layouts[a] == attributes["output_layout"])
    value, best = output, None
    while axes and len(value.uses()) == 1 and not value.is_graph_output():
        [(user, index)] = value.uses()
        if index != 0 or user.graph is not layer.graph:
            break
        axes, value = _rearranged(user, axes, directions * size), user.outputs[0]
        merged = axes and (*axes[:2], "".join(axes[2:]))
        if axes in layouts:
            best = value, layouts[axes], False
        elif axes and axes[3:] == ("u",) and merged in layouts and user.op_type == "Transpose":
            best = value, layouts[merged], True
    if best is None:
        return
    value, layout, splits_directions = best
    set_attribute(layer, "output_layout", layout)
    output.shape, last = None, value.producer()
    assert last is not None
    g.before(last)
    shape = [0, 0, directions, size]
    replace(value, g("Reshape", output, g.ints(*shape)) if splits_directions else output)
    prune(value)


def _rearranged(node: ir.Node, axes: _Axes, width: int) -> _Axes | None:
    """Return the axes of the node's output, or None if it does more than rearrange them."""
    array = constant(node.inputs[1]) if len(node.inputs) == 2 else None
    numbers = [] if array is None or array.ndim != 1 else array.tolist()
    if is_onnx_op(node, "Identity"):
        return axes
    if is_onnx_op(node, "Transpose"):
        perm = node.attributes.get_ints("perm", ())
        return tuple(axes[i] for i in perm) if sorted(perm) == list(range(len(axes))) else None
    if is_onnx_op(node, "Squeeze") and len(numbers) == 1 and abs(numbers[0]) < len(axes):
        place = numbers[0] % len(axes)
        return None if axes[place] else (*axes[:place], *axes[place + 1 :])
    if is_onnx_op(node, "Reshape") and not node.attributes.get_int("allowzero", 0):
        merged = (*axes[:2], "".join(axes[2:]))
        return (
            merged if numbers in ([0, 0, -1], [0, 0, width]) and merged[2] in ("u", "du") else None
        )
    return None
