"""Finding out whether a gradient can itself be differentiated.

Some backward operations, like that of bilinear resizing, raise no error under a second tape: they
just contribute zero.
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

# SEAM The operations that some code ran or traced, in one form: eager, in a graph, or nested.


_FUNCTION_ATTRIBUTES = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), "f"),
    **dict.fromkeys(("If", "StatelessIf"), "then_branch else_branch"),
    **dict.fromkeys(("Case", "StatelessCase"), "branches"),
    **dict.fromkeys(("While", "StatelessWhile"), "body"),
}


class Operation(NamedTuple):
    """`inputs` and `outputs` are keys of tensors. `bodies` are what a call, branch or loop runs."""

    kind: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    bodies: Sequence["Body"] = ()


class Body(NamedTuple):
    arguments: Sequence[Hashable]
    operations: Sequence[Operation]
    results: Sequence[Hashable]


@contextmanager
def recorded_operations() -> Iterator[list[Operation]]:
    """When the block ends, the list holds its operations in order. A tensor's key is `ref()`."""
    found: list[Operation] = []
    if not tf.executing_eagerly():
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        yield found
        for op in graph.get_operations()[before:]:
            bodies = _bodies(op.type, op.node_def) if op.type in _FUNCTION_ATTRIBUTES else ()
            found.append(Operation(op.type, _keys(op.inputs), _keys(op.outputs), bodies))
        return

    def note(
        kind: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:
            kind = tf.compat.as_str(kind)
            bodies = [_body(kind)] if context().has_function(kind) else []
            found.append(Operation(kind, _keys(inputs), _keys(outputs), bodies))

    op_callbacks.add_op_callback(note)
    try:
        yield found
    finally:
        op_callbacks.remove_op_callback(note)


def traced_back(
    operations: Sequence[Operation],
    is_source: Callable[[str], bool],
    given: dict[Hashable, frozenset[str]] | None = None,
) -> dict[Hashable, frozenset[str]]:
    """For each tensor that is computed from one, the kinds of source that lie behind it."""
    behind = dict(given or {})
    for operation in operations:
        inputs = [behind.get(key, frozenset()) for key in operation.inputs]
        if operation.bodies:
            each = [_through(body, operation.kind, inputs, is_source) for body in operation.bodies]
            outputs = [frozenset().union(*branches) for branches in zip(*each, strict=True)]
        else:
            own = [operation.kind] if is_source(operation.kind) else []
            outputs = [frozenset(own).union(*inputs)] * len(operation.outputs)
        behind |= {
            key: kinds for key, kinds in zip(operation.outputs, outputs, strict=False) if kinds
        }
    return behind


def _through(
    body: Body, kind: str, inputs: list[frozenset[str]], is_source: Callable[[str], bool]
) -> list[frozenset[str]]:
    # A conditional's first input chooses the branch, and is no argument of it.
    behind = dict(zip(body.arguments[::-1], inputs[::-1], strict=False))
    while True:  # Neither is a body sorted, nor a loop done in one pass.
        after = traced_back(body.operations, is_source, behind)
        results = [after.get(key, frozenset()) for key in body.results]
        if kind.endswith("While"):
            for argument, result in zip(body.arguments, results, strict=True):
                after[argument] |= result
        if after == behind:
            return results
        behind = after


def _keys(tensors: Any) -> list[Hashable]:
    return [
        tensor.ref() for tensor in tf.nest.flatten(list(tensors)) if isinstance(tensor, tf.Tensor)
    ]


def _bodies(kind: str, node: Any) -> list[Body]:
    attributes = [node.attr[name] for name in _FUNCTION_ATTRIBUTES.get(kind, "").split()]
    return [_body(f.name) for value in attributes for f in value.list.func or [value.func]]


@lru_cache(maxsize=256)
def _body(name: str) -> Body:
    definition = context().get_function_def(name)
    bodies = {node.name: _bodies(node.op, node) for node in definition.node_def}

    def keys(tensors: Iterable[str]) -> list[Hashable]:
        """From "node:output:number". Only the outputs of a node with a body are told apart."""
        parts = [tensor.split(":") for tensor in tensors]
        return [(part[0], int(part[-1])) if bodies.get(part[0]) else part[0] for part in parts]

    operations = []
    for node in definition.node_def:
        own = bodies[node.name]
        outputs = [(node.name, at) for at in range(len(own[0].results))] if own else [node.name]
        operations.append(Operation(node.op, keys(node.input), outputs, own))
    signature = definition.signature
    results = keys(definition.ret[output.name] for output in signature.output_arg)
    return Body([argument.name for argument in signature.input_arg], operations, results)


PROBE_SIDE = 64
_WRONG_UNDER_XLA = ("MaxPoolGrad", "MaxPool3DGrad")


def gradients_and_obstacles(
    tape: tf.GradientTape,
    target: Tensor,
    sources: list[Any],
    seed: Tensor = None,
    xla: bool = False,
) -> tuple[list[Tensor], list[frozenset[str]]]:
    """Dense gradients, and for each the operations on its way that have no second derivative."""
    with recorded_operations() as backward:
        gradients = [
            tf.zeros_like(source) if found is None else tf.convert_to_tensor(found)
            for found, source in zip(tape.gradient(target, sources, seed), sources, strict=True)
        ]
    behind = traced_back(
        backward, lambda kind: _is_dead_end(kind) or (xla and kind.startswith(_WRONG_UNDER_XLA))
    )
    return gradients, [behind.get(gradient.ref(), frozenset()) for gradient in gradients]


def guard_second_derivative(
    gradient: Tensor, obstacles: frozenset[str], refusal: Callable[[str], Exception]
) -> Tensor:
    """The same values. To differentiate them past `obstacles` raises `refusal(a sentence)`."""

    def refuse(_: Tensor) -> NoReturn:
        raise refusal(_sentence("The network", obstacles))

    if not obstacles:
        return gradient
    return tf.custom_gradient(lambda values: (tf.identity(values), refuse))(gradient)


def find_obstacle(model: keras.Model) -> str | None:
    """For a model of images, before any step is traced: a sentence that names its obstacles."""
    if not model.trainable_variables:
        return None
    sides = [side or PROBE_SIDE for side in model.inputs[0].shape[1:3]]
    found: set[str] = set()

    @tf.function(autograph=False)
    def probe(images: Tensor) -> None:
        with tf.GradientTape() as tape:
            outputs = model(keras.tree.pack_sequence_as(model.input, [images]), training=False)
        weights = [weight.value for weight in model.trainable_variables]
        found.update(*gradients_and_obstacles(tape, outputs, weights)[1])

    probe.get_concrete_function(tf.TensorSpec((1, *sides, 3)))
    return _sentence("This model", frozenset(found)) if found else None


def _sentence(subject: str, obstacles: frozenset[str]) -> str:
    names = ", ".join(sorted({kind.partition("Grad")[0] for kind in obstacles}))
    where = "in TensorFlow" if any(map(_is_dead_end, obstacles)) else "with jit_compile"
    return f"{subject} uses {names}, which has no second derivative {where}."


@cache
def _is_dead_end(kind: str) -> bool:
    is_backward = "Grad" in kind or "Backprop" in kind
    # BroadcastGradientArgs gives axes, not values.
    if not is_backward or kind in ("StopGradient", "BroadcastGradientArgs"):
        return False
    try:
        return _gradient_registry.lookup(kind) is None
    except LookupError:
        return True


# SEAM Finding, in a traced objective, a term that no trained weight affects.
# SEAM
# SEAM The objective is taken apart for as long as it is linear. So a value that scales a loss, or passes
# SEAM through a layer, is no term: fixed or not, it changes the gradient.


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
