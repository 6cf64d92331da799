"""Record tensor operations, differentiate them, and lay them out as a tape.

Shapes never depend on the data, so a tape's time and memory are known before it runs. An operation that was already
recorded is reused, and one that no output needs is dropped.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ketlearn.arrays import Integers
from ketlearn.engine.network import interpreter as op
from ketlearn.engine.network.algebra import count_eigenvector_workspace
from ketlearn.engine.network.interpreter import NetworkTape

Leg = Hashable
Legs = tuple[Leg, ...]
Shape = tuple[int, ...]

_RESIDENT = -1
# A named tuple's own constructor is written in Python, and recording calls it more than anything else.
_new_tuple = tuple.__new__
# No machine holds a tensor this large in every lane, and its tables alone would take long to write.
MAX_TENSOR_SIZE = 1 << 25
# The time to move one entry through memory, in multiply-adds.
_ENTRY_COST = 3
# Maps a phasor (1, cos, sin) of half an angle to its derivative with respect to the angle.
_PHASOR_DERIVATIVE = np.array([[0, 0, 0], [0, 0, -0.5], [0, 0.5, 0]])


class NetworkTooLargeError(Exception):
    """The network needs a tensor of `size` entries, or more multiply-adds than the recorder's limit."""

    def __init__(self, size: int) -> None:
        self.size = size


class Tensor(NamedTuple):
    """A handle to the result of a recorded tensor operation, with a name (a leg) for each axis, in row-major order."""

    node: int
    legs: Legs
    shape: Shape

    @property
    def size(self) -> int:
        """The number of entries: the product of `shape`."""
        return prod(self.shape)

    def get_dimension(self, leg: Leg) -> int:
        """Return the length of the axis named `leg`."""
        return self.shape[self.legs.index(leg)]

    def with_legs(self, *legs: Leg) -> Tensor:
        """Return the same tensor with its axes named `legs`, in storage order."""
        return Tensor(self.node, legs, self.shape)

    def rename_legs(self, names: Mapping[Any, Leg]) -> Tensor:
        """Return the same tensor with each leg that is a key of `names` renamed to its value."""
        return Tensor(self.node, tuple([names.get(leg, leg) for leg in self.legs]), self.shape)

    def fuse_legs(self, start: int, stop: int, leg: Leg) -> Tensor:
        """Return the same entries with the axes from `start` to `stop` merged into one named `leg`."""
        shape = (*self.shape[:start], prod(self.shape[start:stop]), *self.shape[stop:])
        return Tensor(self.node, (*self.legs[:start], leg, *self.legs[stop:]), shape)


@dataclass(frozen=True, eq=False)
class _Product:
    """A contraction, with its legs numbered. `_intern_product` shares equal ones, so that they compare by identity."""

    left: Shape
    right: Shape
    out: Shape
    dimensions: Shape

    def get_shape(self, legs: Shape) -> Shape:
        """Return the length of each tensor axis whose number is in `legs`."""
        return tuple([self.dimensions[leg] for leg in legs])

    @cached_property
    def size(self) -> int:
        """The number of entries of the result."""
        return prod(self.get_shape(self.out))

    @cached_property
    def n_multiplies(self) -> int:
        """The cost in multiply-adds: one for each combination of leg indices, plus one for each entry of the result."""
        return prod(self.dimensions) + self.size


_intern_product = lru_cache(maxsize=1 << 12)(_Product)


@lru_cache(maxsize=1 << 15)
def _describe_contraction(
    left: tuple[Legs, Shape], right: tuple[Legs, Shape], legs: Legs | None
) -> tuple[_Product, Legs, Shape]:
    """Return the `_Product` that describes contracting two tensors, and the result's axis names and shape.

    `left` and `right` are each (axis names, shape). `legs` names the result's axes, and if None they are the axes that
    only one operand has. The result is cached, because a circuit's layers repeat the same contractions.
    """
    dimensions = dict(zip(*left, strict=True)) | dict(zip(*right, strict=True))
    leg_indices = {leg: k for k, leg in enumerate(dimensions)}
    if legs is None:
        legs = tuple([leg for leg in leg_indices if (leg in left[0]) != (leg in right[0])])
    numbered = (tuple([leg_indices[leg] for leg in names]) for names in (left[0], right[0], legs))
    product = _intern_product(*numbered, tuple(dimensions.values()))
    return product, legs, product.get_shape(product.out)


class _LoopNest(NamedTuple):
    """The four loops of `contract_tensors` (batches, rows, columns, terms): their legs, and the tensors with those."""

    product: _Product
    groups: list[tuple[list[int], tuple[Shape, ...]]]
    is_swapped: bool
    """Whether the operands are swapped, so that the rows outnumber the columns."""

    @property
    def n_offsets(self) -> int:
        """The length of the table that `build_table` returns."""
        return 4 + sum(prod(self.product.get_shape(tuple(legs))) * len(tensors) for legs, tensors in self.groups)

    def build_table(self) -> Integers:
        """Return the integer table that `contract_tensors` reads: four loop lengths, then memory offsets.

        The loops are over batches, rows, columns and summed terms. Each iteration has an offset in each tensor that its
        loop indexes.
        """
        parts = []
        for legs, tensors in self.groups:
            table = np.zeros((1, len(tensors)), np.int64)
            for leg in legs:
                strides = [prod(self.product.get_shape(axes[axes.index(leg) + 1 :])) for axes in tensors]
                steps = np.outer(np.arange(self.product.dimensions[leg]), strides)
                table = (table[:, None] + steps).reshape(-1, len(tensors))
            parts.append(table)
        return np.concatenate([[len(part) for part in parts], *(part.ravel() for part in parts)])


def _plan_loop_nest(product: _Product) -> _LoopNest:
    """Group the axes of the tensor contraction `product` into the four loops of a batched matrix product.

    The returned loops are over batches, rows, columns and summed terms.
    """
    left, right, out = product.left, product.right, product.out
    rows, columns = [leg for leg in left if leg not in right], [leg for leg in right if leg not in left]
    is_swapped = prod(product.get_shape(tuple(rows))) < prod(product.get_shape(tuple(columns)))
    if is_swapped:
        left, right = right, left
        rows, columns = columns, rows
    batches, terms = [leg for leg in left if leg in right and leg in out], [leg for leg in left if leg not in out]
    groups: Any = [(batches, (left, right, out)), (rows, (left, out)), (columns, (right, out)), (terms, (left, right))]
    return _LoopNest(product, groups, is_swapped)


def _build_offset_tables(loop_nests: list[_LoopNest]) -> Integers:
    """Return the tables of loop lengths and memory offsets for the tensor contractions `loop_nests`, concatenated."""
    return np.concatenate([np.empty(0, np.int64), *(nest.build_table() for nest in loop_nests)])


@lru_cache(maxsize=1 << 12)
def _find_contraction_order(operands: tuple[Shape, ...], dimensions: Shape) -> Any:
    """Return the cheapest order of pairwise contractions, as nested pairs of indices into `operands`.

    Each operand is a tuple of leg indices into `dimensions`. The search is exponential in the number of operands.
    """
    masks = [sum(1 << leg for leg in legs) for legs in operands]

    @cache
    def count_entries(mask: int) -> int:
        return prod(dimension for leg, dimension in enumerate(dimensions) if mask >> leg & 1)

    best: dict[int, tuple[int, int, Any]] = {1 << k: (0, mask, k) for k, mask in enumerate(masks)}
    for subset in range(1, 1 << len(operands)):
        part = (subset - 1) & subset
        while part > subset ^ part:
            (cost, legs, order), (other_cost, other_legs, other_order) = best[part], best[subset ^ part]
            cost += other_cost + count_entries(legs | other_legs) + _ENTRY_COST * count_entries(legs ^ other_legs)
            if subset not in best or cost < best[subset][0]:
                best[subset] = cost, legs ^ other_legs, (other_order, order)
            part = (part - 1) & subset
    return best[(1 << len(operands)) - 1][2]


class _Node(NamedTuple):
    """One recorded operation: its result's size, its operands' node indices, and an opcode-specific argument."""

    opcode: int
    size: int
    operands: tuple[int, ...]
    argument: Any


class TapeRecorder:
    """Records real or complex tensor operations, and compiles them to a `NetworkTape` that runs on many input rows.

    Recording raises `NetworkTooLargeError` once the operations exceed `max_multiplies` multiply-adds.
    """

    def __init__(self, dtype: type, max_multiplies: float = np.inf) -> None:
        self.dtype, self._remaining_multiplies = np.dtype(dtype), [max_multiplies]
        self._nodes: list[_Node] = []
        self._node_indices: dict[_Node, int] = {}
        self._n_resident = self._n_shared = 0

    def create_sibling(self) -> TapeRecorder:
        """Return an empty recorder with the same dtype, whose multiply-adds count towards the same limit."""
        other = TapeRecorder(self.dtype.type)
        other._remaining_multiplies = self._remaining_multiplies
        return other

    def _add_node(self, opcode: int, legs: Legs, shape: Shape, operands: tuple[int, ...], argument: Any = 0) -> Tensor:
        """Record the operation `opcode` on the earlier results with indices `operands`, and return its result.

        The result has the axis names `legs` and the dimensions `shape`, and `argument` is specific to `opcode`. An
        identical earlier operation is reused.
        """
        node = _new_tuple(_Node, (opcode, prod(shape), operands, argument))
        if (index := self._node_indices.get(node)) is None:
            self._remaining_multiplies[0] -= _count_multiplies(node)
            if node.size > MAX_TENSOR_SIZE or self._remaining_multiplies[0] < 0:
                raise NetworkTooLargeError(node.size)
            index = self._node_indices[node] = len(self._nodes)
            self._nodes.append(node)
        return _new_tuple(Tensor, (index, legs, shape))

    def add_constant(self, values: ArrayLike, *legs: Leg) -> Tensor:
        """Return a tensor of `values`, with axes named `legs`, that is the same for every row."""
        array = np.asarray(values, self.dtype)
        return self._add_node(op.CONSTANT, legs, array.shape, (), array.tobytes())

    def add_input(self, start: int, size: int, leg: Leg) -> Tensor:
        """Return a vector, on an axis named `leg`, of `size` of each row's real run-time inputs from index `start`."""
        return self._add_node(op.INPUT, (leg,), (size,), (), start)

    def add_phasor(self, input_index: int, leg: Leg) -> Tensor:
        """Return (1, cos(x / 2), sin(x / 2)) on an axis named `leg`, for the run-time input x at `input_index`."""
        return self._add_node(op.PHASOR, (leg,), (3,), (), input_index)

    def add_resident(self, legs: Legs, shape: Shape) -> Tensor:
        """Return a tensor of `shape`, with axes named `legs`, for per-row state that persists across time steps.

        It reads the next unassigned entries of the `resident` array of `run_network_tape`.
        """
        self._n_resident += prod(shape)
        return self._add_node(_RESIDENT, legs, shape, (), self._n_resident - prod(shape))

    def add_shared(self, legs: Legs, shape: Shape) -> Tensor:
        """Return a tensor of `shape`, with axes named `legs`, that varies with the time step but not with the row.

        It reads the next unassigned entries of the `shared` array of `run_network_tape`.
        """
        self._n_shared += prod(shape)
        return self._add_node(op.SHARED, legs, shape, (), self._n_shared - prod(shape))

    def conjugate(self, tensor: Tensor) -> Tensor:
        """Return the complex conjugate of `tensor`. On a real recorder, that is `tensor` itself."""
        return (
            self._add_node(op.CONJUGATE, tensor.legs, tensor.shape, (tensor.node,))
            if self.dtype.kind == "c"
            else tensor
        )

    def raise_to_quarter_power(self, tensor: Tensor, quarters: int) -> Tensor:
        """Return each entry of `tensor` to the power `quarters` / 4, or zero for an entry below `MIN_WEIGHT`."""
        return self._add_node(op.ROOT, tensor.legs, tensor.shape, (tensor.node,), quarters)

    def compute_cholesky_factor(self, gram: Tensor) -> Tensor:
        """Record the Cholesky factorization of `gram`, and return the (n, n) L with L L^dagger = `gram`.

        `gram` must be stored with its row axes first.
        """
        n = round(gram.size**0.5)
        return self._add_node(op.CHOLESKY, (None, None), (n, n), (gram.node,), n)

    def compute_eigenvectors(self, gram: Tensor, count: int) -> Tensor:
        """Return the (count, n) eigenvectors of the `count` largest eigenvalues of the positive
        semi-definite `gram`.
        """
        n = round(gram.size**0.5)
        return self._add_node(op.EIGENVECTORS, (None, None), (count, n), (gram.node,), n)

    def measure_qubit(self, paulis: Tensor, uniform: Tensor) -> Tensor:
        """Measure Z on a qubit with the (I, X, Y, Z) expectation values `paulis`, using the random number `uniform`.

        Return the Pauli coefficients of the renormalising projector on the outcome.
        """
        return self._add_node(op.MEASURE, paulis.legs, paulis.shape, (paulis.node, uniform.node))

    def contract(self, left: Tensor, right: Tensor, legs: Legs | None = None) -> Tensor:
        """Record the contraction of the tensors `left` and `right`, and return the result, with axes named `legs`.

        Common axes that are not in `legs` are summed over. If `legs` is None, all the common axes are.
        """
        product, legs, shape = _describe_contraction(left[1:], right[1:], legs)
        return self._add_node(op.CONTRACT, legs, shape, (left.node, right.node), product)

    def contract_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """Record the contraction of `tensors` in the cheapest order, and return the result.

        Each axis name that two of `tensors` share is summed over.
        """
        tensors = list(tensors)
        while len(tensors) > 7:  # The search for an order is exponential.
            smallest = min(range(1, len(tensors)), key=lambda k: tensors[k].size)
            tensors[0] = self.contract(tensors[0], tensors.pop(smallest))
        dimensions = {leg: dimension for tensor in tensors for leg, dimension in zip(*tensor[1:], strict=True)}
        leg_indices = {leg: k for k, leg in enumerate(dimensions)}
        operands = tuple([tuple([leg_indices[leg] for leg in tensor.legs]) for tensor in tensors])
        return self._contract_in_order(tensors, _find_contraction_order(operands, tuple(dimensions.values())))

    def _contract_in_order(self, tensors: Sequence[Tensor], order: Any) -> Tensor:
        """Return the contraction of `tensors` in `order`: an index, or a pair of such orders."""
        if isinstance(order, int):
            return tensors[order]
        return self.contract(self._contract_in_order(tensors, order[0]), self._contract_in_order(tensors, order[1]))

    def normalize_tensor(self, tensor: Tensor) -> Tensor:
        """Return `tensor` divided by its 2-norm."""
        return self.contract(tensor, self.raise_to_quarter_power(self.contract(self.conjugate(tensor), tensor), -2))

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the entrywise sum of two tensors that are stored in the same order."""
        return self._add_node(op.ADD, left.legs, left.shape, (left.node, right.node))

    def compute_cotangents(self, seeds: Sequence[tuple[Tensor, Tensor]], targets: Sequence[Tensor]) -> list[Tensor]:
        """Return the cotangent of each tensor in `targets`, by reverse-mode differentiation.

        The loss is L = Re sum(seed * value) over the (value, seed) pairs in `seeds`, and dL = Re(cotangent * dx).
        """
        dependent_nodes = {tensor.node for tensor in targets}
        for index, node in enumerate(self._nodes):
            if not dependent_nodes.isdisjoint(node.operands):
                dependent_nodes.add(index)
        totals: dict[int, Tensor] = {}

        def accumulate_cotangent(index: int, cotangent: Tensor) -> None:
            totals[index] = self.add(totals[index], cotangent) if index in totals else cotangent

        for value, seed in seeds:
            accumulate_cotangent(value.node, seed)
        for index in sorted(dependent_nodes, reverse=True):
            opcode, _, operands, product = self._nodes[index]
            if index not in totals or not operands:
                continue
            if opcode == op.CONJUGATE:
                accumulate_cotangent(operands[0], self.conjugate(totals[index]))
                continue
            assert opcode == op.CONTRACT, "A truncation has no derivative on the tape."
            cotangent = Tensor(totals[index].node, product.out, product.get_shape(product.out))
            factors = [
                Tensor(operand, legs, product.get_shape(legs))
                for operand, legs in zip(operands, (product.left, product.right), strict=True)
            ]
            for factor, other in (factors, factors[::-1]):
                if factor.node in dependent_nodes:
                    accumulate_cotangent(factor.node, self.contract(cotangent, other, factor.legs))
        results = (totals.get(target.node) or self.add_constant(np.zeros(target.size), None) for target in targets)
        return [target._replace(node=result.node) for target, result in zip(targets, results, strict=True)]

    def compute_angle_derivatives(
        self, seeds: Sequence[tuple[Tensor, Tensor]], input_indices: Sequence[int]
    ) -> list[Tensor]:
        """Record the derivative of a loss L by each gate angle in `input_indices`, and return the scalar tensors.

        `input_indices` are indices of run-time inputs that `add_phasor` reads. Each scalar's real part is the
        derivative. L = Re sum(seed * value) over the (value, seed) pairs in `seeds`.
        """
        phasors = [self.add_phasor(index, "phasor") for index in input_indices]
        derivative = self.add_constant(_PHASOR_DERIVATIVE, "derivative", "phasor")
        return [
            self.contract(self.contract(derivative, phasor), cotangent.with_legs("derivative"))
            for phasor, cotangent in zip(phasors, self.compute_cotangents(seeds, phasors), strict=True)
        ]

    def build_tape(self, outputs: Sequence[Tensor], carried: Sequence[tuple[Tensor, Tensor]] = ()) -> NetworkTape:
        """Compile the recorded operations to a `NetworkTape`, an instruction list that writes `outputs` in order.

        For each (resident tensor, new value) in `carried`, the tape finally stores the new value for the next time
        step. Operations that neither needs are dropped.
        """
        starts = np.cumsum([0, *(tensor.size for tensor in outputs)]).tolist()
        output_offsets = defaultdict(list)
        for tensor, start in zip(outputs, starts, strict=False):
            output_offsets[tensor.node].append(start)
        last_use = dict.fromkeys((new.node for _, new in carried), len(self._nodes))
        for index in reversed(range(len(self._nodes))):
            if index in output_offsets or index in last_use:
                last_use.setdefault(index, index)
                for operand in self._nodes[index].operands:
                    last_use.setdefault(operand, index)

        allocator = _ArenaAllocator(self.dtype, self._n_resident)
        for index in sorted(last_use):
            node = self._nodes[index]
            allocator.emit_node(index, node)
            for start in output_offsets.get(index, ()):
                allocator.instructions.append((op.OUTPUT, 0, node.size, allocator.offsets[index], 0, start))
            for used_index in {index, *node.operands}:
                if last_use[used_index] == index:
                    allocator.release_node(used_index, self._nodes[used_index])
        for old, new in carried:
            allocator.instructions.append(
                (op.CARRY, 0, old.size, allocator.offsets[new.node], 0, self._nodes[old.node].argument)
            )
        return allocator.build_tape(starts[-1])


def _count_multiplies(node: _Node) -> int:
    """Return the approximate number of multiply-adds of the recorded tensor operation `node`."""
    if node.opcode == op.CONTRACT:
        return int(node.argument.n_multiplies)
    if node.opcode == op.EIGENVECTORS:
        return (4 * node.argument + 100) * node.argument**2
    return node.size * (node.argument // 4 + 1 if node.opcode == op.CHOLESKY else 1)


def _count_arena_vectors(node: _Node) -> int:
    """Return the SIMD vectors of working memory that the recorded operation `node` needs for result and scratch."""
    if node.opcode == op.EIGENVECTORS:
        return count_eigenvector_workspace(node.argument, node.size // node.argument)[0]
    return node.size


class _ArenaAllocator:
    """Assigns each recorded operation an offset in the arena (a thread's working memory), and emits instructions.

    The block freed last is reused first, since it is still in the processor's cache.
    """

    def __init__(self, dtype: np.dtype[Any], n_resident: int) -> None:
        self.instructions: list[tuple[int, ...]] = []
        self.offsets: dict[int, int] = {}
        self._dtype, self._n_vectors = dtype, n_resident
        self._n_band_vectors = self._n_multiplies = 0
        self._free_offsets: dict[int, list[int]] = defaultdict(list)
        self._tables: dict[_Product, tuple[int, _LoopNest]] = {}
        self._n_offsets, self._constants = 0, bytearray()

    def emit_node(self, index: int, node: _Node) -> None:
        """Allocate memory for the result of the recorded operation `node`, and append the instruction for it.

        `index` is the operation's index in the recorder.
        """
        if node.opcode == _RESIDENT:
            self.offsets[index] = node.argument
            return
        vector_count = _count_arena_vectors(node)
        if free_offsets := self._free_offsets[vector_count]:
            self.offsets[index] = free_offsets.pop()
        else:
            self.offsets[index] = self._n_vectors
            self._n_vectors += vector_count
        a, b, *_ = *(self.offsets[operand] for operand in node.operands), 0, 0
        argument = node.argument
        if node.opcode == op.CONTRACT:
            if argument not in self._tables:
                self._tables[argument] = self._n_offsets, _plan_loop_nest(argument)
                self._n_offsets += self._tables[argument][1].n_offsets
            argument, loops = self._tables[argument]
            a, b = (b, a) if loops.is_swapped else (a, b)
        elif node.opcode == op.CONSTANT:
            argument = len(self._constants) // self._dtype.itemsize
            self._constants += node.argument
        elif node.opcode == op.EIGENVECTORS:
            self._n_band_vectors = max(self._n_band_vectors, count_eigenvector_workspace(argument, 0)[1])
        self._n_multiplies += _count_multiplies(node)
        self.instructions.append((node.opcode, self.offsets[index], node.size, a, b, argument))

    def release_node(self, index: int, node: _Node) -> None:
        """Free the working memory that holds the result of the recorded operation `node`, for later results.

        `index` is the operation's index in the recorder.
        """
        if node.opcode != _RESIDENT:
            self._free_offsets[_count_arena_vectors(node)].append(self.offsets[index])

    def build_tape(self, n_outputs: int) -> NetworkTape:
        """Return the instructions emitted so far as a runnable `NetworkTape` with `n_outputs` entries for each row."""
        instructions = np.array(self.instructions, np.int64).reshape(-1, 6)
        tables = cache(partial(_build_offset_tables, [loops for _, loops in self._tables.values()]))
        sizes = self._n_vectors, self._n_band_vectors, n_outputs, self._n_multiplies
        return NetworkTape(instructions, tables, np.frombuffer(self._constants, self._dtype), *sizes)
