"""Finding, in a traced objective, a term that no trained weight affects.

The objective is taken apart for as long as it is linear. So a value that scales a loss, or passes
through a layer, is no term: fixed or not, it changes the gradient.
"""

from collections.abc import Callable, Iterable, Sequence

import keras
import tensorflow as tf

from dg_keras.tensors import Tensor

SUMS = {"Add", "AddN", "AddV2", "Sub"}
LINEAR = SUMS | {
    *("Cast", "Identity", "IdentityN", "Neg", "Mean", "Sum", "UnsortedSegmentSum"),
    *("ConcatV2", "ExpandDims", "Pack", "Reshape", "SplitV", "Squeeze", "StridedSlice"),
    "CollectiveReduceV2",
}
BLIND_TO_VALUES = {"OnesLike", "Rank", "Shape", "ShapeN", "Size", "ZerosLike"}


def idle_terms(
    objective: Tensor,
    inputs: Tensor,
    weights: Sequence[keras.Variable],
    helpers: Sequence[keras.Variable],
) -> list[Tensor]:
    """The terms that are computed from `inputs`, and whose gradient in `weights` is nothing.

    A term that trains one of `helpers` is of use if the other terms depend on that one. This adds
    no operation to the graph; and eagerly, where there is no graph, it finds nothing.
    """
    if not tf.is_symbolic_tensor(objective):
        return []
    ops = [op for op in objective.graph.get_operations() if op.type not in BLIND_TO_VALUES]
    moving = _after(ops, _handles(weights), _passes_gradient)
    terms, factors = _taken_apart(objective, moving)
    if not terms:
        return []
    felt = _before(ops, factors)
    useful = felt | _after(ops, _handles(helpers) & felt, _passes_gradient)
    given = {part.ref() for part in tf.nest.flatten(inputs) if tf.is_symbolic_tensor(part)}
    idle = _after(ops, given, lambda _: True) - useful
    return [term for term in terms if term.ref() in idle and not _is_stopped(term)]


def _is_stopped(term: Tensor) -> bool:
    """To add such a value is to ask for a constant, as `logsumexp` does with its maximum."""
    kind, operands = term.op.type, list(term.op.inputs)
    if kind in LINEAR or kind in ("Mul", "RealDiv"):
        values = [x for x in operands if x.dtype.is_floating and x.op.type != "Const"]
        return bool(values) and all(map(_is_stopped, values))
    return kind == "StopGradient"


def _taken_apart(objective: Tensor, moving: set) -> tuple[list[Tensor], list[Tensor]]:
    """The fixed values that are added into it, and those on which its gradient depends."""
    terms, factors, waiting, seen = [], [], [objective], set()
    while waiting:
        tensor = waiting.pop()
        if tensor.ref() in seen or tensor.ref() not in moving:
            continue
        seen.add(tensor.ref())
        kind, operands = tensor.op.type, list(tensor.op.inputs)
        fixed = [operand for operand in operands if operand.ref() not in moving]
        if kind in SUMS:
            terms += fixed
        elif kind == "Mul" and fixed:
            factors += fixed
        elif kind in ("RealDiv", "DivNoNan") and operands[1].ref() not in moving:
            pass  # A mean's count is exchanged in one tensor with its sum, so it is no factor.
        elif kind not in LINEAR:
            factors.append(tensor)
            continue
        waiting += operands
    return terms, factors


def _handles(weights: Iterable[keras.Variable]) -> set:
    """As the graph knows them, on every device."""
    copies = tf.distribute.get_strategy().experimental_local_results
    return {tf.convert_to_tensor(copy.handle).ref() for w in weights for copy in copies(w.value)}


def _passes_gradient(tensor: Tensor) -> bool:
    discrete = tensor.dtype.is_integer or tensor.dtype.is_bool
    return not discrete and tensor.op.type != "StopGradient"


def _after(ops: list[tf.Operation], starts: set, passes: Callable[[Tensor], bool]) -> set:
    reached = set(starts)
    for op in ops:
        if any(tensor.ref() in reached for tensor in op.inputs):
            reached.update(tensor.ref() for tensor in op.outputs if passes(tensor))
    return reached


def _before(ops: list[tf.Operation], ends: list[Tensor]) -> set:
    reached = {tensor.ref() for tensor in ends}
    for op in reversed(ops):
        if any(tensor.ref() in reached for tensor in op.outputs):
            reached.update(tensor.ref() for tensor in op.inputs)
    return reached
