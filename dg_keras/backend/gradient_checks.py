"""Inspect traced gradients for two faults that TensorFlow passes over in silence.

Some backward operations, like that of bilinear resizing, raise no error under a second tape: they
just contribute zero. And a term of an objective that no trained weight affects does nothing.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple, NoReturn

import keras
import tensorflow as tf
from tensorflow.python.eager.context import context
from tensorflow.python.framework import op_callbacks
from tensorflow.python.framework.ops import _gradient_registry

from dg_keras.tensors import Tensor

Obstacles = frozenset[str]
"""The kinds of operation behind a gradient that have no second derivative."""
_PROBE_SIDE = 64
_WRONG_UNDER_XLA = ("MaxPoolGrad", "MaxPool3DGrad")
_BODY_ATTRIBUTES = {
    "PartitionedCall": ["f"],
    "If": ["then_branch", "else_branch"],
    "Case": ["branches"],
    "While": ["body"],
}
"""The attributes that name what an operation runs. Each also has a Stateful or Stateless form."""
_SUMS = {"Add", "AddN", "AddV2", "Sub"}
_RESHAPES = {"ConcatV2", "ExpandDims", "Pack", "Reshape", "SplitV", "Squeeze", "StridedSlice"}
_REDUCTIONS = {"Mean", "Sum", "UnsortedSegmentSum", "CollectiveReduceV2"}
_LINEAR = _SUMS | _RESHAPES | _REDUCTIONS | {"Cast", "Identity", "IdentityN", "Neg"}
_BLIND_TO_VALUES = {"OnesLike", "Rank", "Shape", "ShapeN", "Size", "ZerosLike"}


def gradients_and_obstacles(
    tape: tf.GradientTape,
    target: Tensor,
    sources: list[Any],
    seed: Tensor = None,
    xla: bool = False,
) -> tuple[list[Tensor], list[Obstacles]]:
    """Take dense gradients, and find what keeps each of them from being differentiated again."""

    def is_obstacle(kind: str) -> bool:
        return _has_no_derivative(kind) or (xla and kind.startswith(_WRONG_UNDER_XLA))

    with _recorded_operations() as backward:
        gradients = [
            tf.zeros_like(source) if found is None else tf.convert_to_tensor(found)
            for found, source in zip(tape.gradient(target, sources, seed), sources, strict=True)
        ]
    behind = _obstacles_behind(backward, is_obstacle, {})
    return gradients, [behind.get(gradient.ref(), frozenset()) for gradient in gradients]


def guard_second_derivative(
    gradient: Tensor, obstacles: Obstacles, refusal: Callable[[str], Exception]
) -> Tensor:
    """Pass a gradient on. To differentiate it past `obstacles` raises `refusal(a sentence)`."""

    def refuse(_: Tensor) -> NoReturn:
        raise refusal(_describe("The network", obstacles))

    if not obstacles:
        return gradient
    return tf.custom_gradient(lambda values: (tf.identity(values), refuse))(gradient)


def find_obstacle(model: keras.Model) -> str | None:
    """Say why a model of images has no second derivative, before any step is traced; or None."""
    if not model.trainable_variables:
        return None
    sides = [side or _PROBE_SIDE for side in model.inputs[0].shape[1:3]]
    found: set[str] = set()

    @tf.function(autograph=False)
    def probe(images: Tensor) -> None:
        with tf.GradientTape() as tape:
            outputs = model(keras.tree.pack_sequence_as(model.input, [images]), training=False)
        weights = [weight.value for weight in model.trainable_variables]
        found.update(*gradients_and_obstacles(tape, outputs, weights)[1])

    probe.get_concrete_function(tf.TensorSpec((1, *sides, 3)))
    return _describe("This model", frozenset(found)) if found else None


def _describe(subject: str, obstacles: Obstacles) -> str:
    names = ", ".join(sorted({kind.partition("Grad")[0] for kind in obstacles}))
    where = "in TensorFlow" if any(map(_has_no_derivative, obstacles)) else "with jit_compile"
    return f"{subject} uses {names}, which has no second derivative {where}."


@cache
def _has_no_derivative(kind: str) -> bool:
    is_backward = "Grad" in kind or "Backprop" in kind
    # BroadcastGradientArgs gives axes, not values.
    if not is_backward or kind in ("StopGradient", "BroadcastGradientArgs"):
        return False
    try:
        return _gradient_registry.lookup(kind) is None
    except LookupError:
        return True


class _Operation(NamedTuple):
    """An eager or traced operation, with its tensors' keys, and any calls, branches or loops."""

    kind: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    bodies: Sequence["_Body"]


class _Body(NamedTuple):
    arguments: Sequence[Hashable]
    operations: Sequence[_Operation]
    results: Sequence[Hashable]


@contextmanager
def _recorded_operations() -> Iterator[list[_Operation]]:
    """Give a list that holds this block's operations, in order, once it has ended."""
    found: list[_Operation] = []

    def record(kind: str, inputs: Any, outputs: Any, bodies: list[_Body]) -> None:
        def keys(tensors: Any) -> list[Hashable]:
            return [x.ref() for x in tf.nest.flatten(list(tensors)) if isinstance(x, tf.Tensor)]

        found.append(_Operation(kind, keys(inputs), keys(outputs), bodies))

    def on_eager_operation(
        kind: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:
            kind = tf.compat.as_str(kind)
            record(kind, inputs, outputs, [_body(kind)] if context().has_function(kind) else [])

    if tf.executing_eagerly():
        op_callbacks.add_op_callback(on_eager_operation)
        try:
            yield found
        finally:
            op_callbacks.remove_op_callback(on_eager_operation)
    else:
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        yield found
        for op in graph.get_operations()[before:]:
            bodies = _bodies(op.node_def) if _body_attributes(op.type) else []
            record(op.type, op.inputs, op.outputs, bodies)


def _body_attributes(kind: str) -> list[str]:
    return _BODY_ATTRIBUTES.get(kind.removeprefix("Stateful").removeprefix("Stateless"), [])


def _bodies(node: Any) -> list[_Body]:
    attributes = [node.attr[name] for name in _body_attributes(node.op)]
    return [_body(f.name) for value in attributes for f in value.list.func or [value.func]]


@lru_cache(maxsize=256)
def _body(name: str) -> _Body:
    definition = context().get_function_def(name)
    bodies = {node.name: _bodies(node) for node in definition.node_def}

    def keys(tensors: Iterable[str]) -> list[Hashable]:
        # A name is "node:output:number". Only the outputs of a node with a body are told apart.
        parts = [tensor.split(":") for tensor in tensors]
        return [(part[0], int(part[-1])) if bodies.get(part[0]) else part[0] for part in parts]

    operations = []
    for node in definition.node_def:
        own = bodies[node.name]
        outputs = [(node.name, at) for at in range(len(own[0].results))] if own else [node.name]
        operations.append(_Operation(node.op, keys(node.input), outputs, own))
    signature = definition.signature
    results = keys(definition.ret[output.name] for output in signature.output_arg)
    return _Body([argument.name for argument in signature.input_arg], operations, results)


def _obstacles_behind(
    operations: Sequence[_Operation],
    is_obstacle: Callable[[str], bool],
    known: dict[Hashable, Obstacles],
) -> dict[Hashable, Obstacles]:
    """Carry obstacles forward, to every tensor that is computed from one."""
    behind = dict(known)
    for kind, input_keys, output_keys, bodies in operations:
        inputs = [behind.get(key, frozenset()) for key in input_keys]
        if bodies:
            each = [_obstacles_of_results(body, kind, inputs, is_obstacle) for body in bodies]
            outputs = [frozenset().union(*branches) for branches in zip(*each, strict=True)]
        else:
            own = frozenset([kind] if is_obstacle(kind) else [])
            outputs = [own.union(*inputs)] * len(output_keys)
        behind |= {key: kinds for key, kinds in zip(output_keys, outputs, strict=False) if kinds}
    return behind


def _obstacles_of_results(
    body: _Body, kind: str, inputs: list[Obstacles], is_obstacle: Callable[[str], bool]
) -> list[Obstacles]:
    # A conditional's first input chooses the branch, and is no argument of it.
    behind = dict(zip(body.arguments[::-1], inputs[::-1], strict=False))
    while True:  # Neither is a body sorted, nor a loop done in one pass.
        after = _obstacles_behind(body.operations, is_obstacle, behind)
        results = [after.get(key, frozenset()) for key in body.results]
        if kind.endswith("While"):
            for argument, result in zip(body.arguments, results, strict=True):
                after[argument] |= result
        if after == behind:
            return results
        behind = after


def idle_terms(
    objective: Tensor,
    inputs: Tensor,
    weights: Sequence[keras.Variable],
    helpers: Sequence[keras.Variable],
) -> list[Tensor]:
    """Find the terms of a traced objective that depend on `inputs`, but on none of `weights`.

    The objective is taken apart for as long as it is linear. So a value that scales a loss, or
    passes through a layer, is no term: fixed or not, it changes the gradient. A term that trains
    one of `helpers` is of use if the other terms depend on that one. Eagerly, nothing is found.
    """
    if not tf.is_symbolic_tensor(objective):
        return []
    ops = [op for op in objective.graph.get_operations() if op.type not in _BLIND_TO_VALUES]
    trained = _downstream(ops, _handles(weights), _passes_gradient)
    terms, factors = _fixed_terms_and_factors(objective, trained)
    if not terms:
        return []
    in_gradient = _upstream(ops, factors)
    useful = in_gradient | _downstream(ops, _handles(helpers) & in_gradient, _passes_gradient)
    given = {part.ref() for part in tf.nest.flatten(inputs) if tf.is_symbolic_tensor(part)}
    idle = _downstream(ops, given, lambda _: True) - useful
    return [term for term in terms if term.ref() in idle and not _is_stopped(term)]


def _fixed_terms_and_factors(objective: Tensor, trained: set) -> tuple[list[Tensor], list[Tensor]]:
    """Return the fixed values that are terms of the objective, and its gradient's factors."""
    terms, factors, waiting, seen = [], [], [objective], set()
    while waiting:
        tensor = waiting.pop()
        if tensor.ref() in seen or tensor.ref() not in trained:
            continue
        seen.add(tensor.ref())
        kind, operands = tensor.op.type, list(tensor.op.inputs)
        fixed = [operand for operand in operands if operand.ref() not in trained]
        if kind in _SUMS:
            terms += fixed
        elif kind == "Mul" and fixed:
            factors += fixed
        elif kind in ("RealDiv", "DivNoNan") and operands[1].ref() not in trained:
            pass  # A mean's count is exchanged in one tensor with its sum, so it is no factor.
        elif kind not in _LINEAR:
            factors.append(tensor)
            continue
        waiting += operands
    return terms, factors


def _is_stopped(term: Tensor) -> bool:
    """Tell whether a term is a constant on purpose, as the maximum is in `logsumexp`."""
    if term.op.type in _LINEAR or term.op.type in ("Mul", "RealDiv"):
        values = [x for x in term.op.inputs if x.dtype.is_floating and x.op.type != "Const"]
        return bool(values) and all(map(_is_stopped, values))
    return term.op.type == "StopGradient"


def _handles(weights: Iterable[keras.Variable]) -> set:
    """Return the keys by which the graph knows these weights, on every device."""
    copies = tf.distribute.get_strategy().experimental_local_results
    return {tf.convert_to_tensor(copy.handle).ref() for w in weights for copy in copies(w.value)}


def _passes_gradient(tensor: Tensor) -> bool:
    is_discrete = tensor.dtype.is_integer or tensor.dtype.is_bool
    return not is_discrete and tensor.op.type != "StopGradient"


def _downstream(ops: list[tf.Operation], starts: set, passes: Callable[[Tensor], bool]) -> set:
    reached = set(starts)
    for op in ops:
        if any(tensor.ref() in reached for tensor in op.inputs):
            reached.update(tensor.ref() for tensor in op.outputs if passes(tensor))
    return reached


def _upstream(ops: list[tf.Operation], ends: list[Tensor]) -> set:
    reached = {tensor.ref() for tensor in ends}
    for op in reversed(ops):
        if any(tensor.ref() in reached for tensor in op.outputs):
            reached.update(tensor.ref() for tensor in op.inputs)
    return reached
