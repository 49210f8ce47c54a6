"""A small notation for writing vector code as LLVM IR, callable from Numba.

A function under `@vectorized` runs once, at compile time, and each operation on a `Value` emits
an instruction. So Python's own loops and lists unroll, while `loop` and `cases` emit branches.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

_b: Any = None  # the builder of the function being emitted; Numba compiles one at a time


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Any], "Value"]:
    def emit(self: "Value", other: Any) -> "Value":
        operands = self.ir, self.like(other).ir
        if self.is_float:
            return Value(getattr(_b, on_floats)(*operands, flags=["contract"]))
        return Value(getattr(_b, on_integers)(*operands))

    return emit


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def emit(self: "Value", other: Any) -> "Value":
        compare = _b.fcmp_ordered if self.is_float else _b.icmp_signed
        return Value(compare(symbol, self.ir, self.like(other).ir))

    return emit


class Value:
    """A scalar or a vector. The right operand may be a number or a scalar: it is broadcast."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes = getattr(value.type, "count", 0)
        self.element = getattr(value.type, "element", value.type)
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __truediv__ = _operator("mul", "fmul"), _operator("sdiv", "fdiv")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__, shift_signed = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")

    def like(self, other: Any) -> "Value":
        if not isinstance(other, Value):
            return constant(other, self.element, self.lanes)
        return other.broadcast(self.lanes) if self.lanes and not other.lanes else other

    def broadcast(self, lanes: int) -> "Value":
        single = _b.insert_element(
            ir.Constant(ir.VectorType(self.element, 1), None), self.ir, I32(0)
        )
        return Value(single).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """A vector of these lanes. Those of `other` are numbered after this one's."""
        mask = constant(list(lanes), I32)
        return Value(_b.shuffle_vector(self.ir, (other or self).ir, mask.ir))

    def lane(self, index: int) -> "Value":
        return Value(_b.extract_element(self.ir, I32(index)))

    def to(self, element: Any) -> "Value":
        """Convert each lane. Integers are signed."""
        if self.is_float:
            convert = _b.fpext
        elif element == F32:
            convert = _b.sitofp
        else:
            convert = _b.sext if element.width > self.element.width else _b.trunc
        return Value(convert(self.ir, _type(element, self.lanes)))

    def view(self, element: Any) -> "Value":
        """The same bits as lanes of another type."""
        lanes = max(1, self.lanes) * _width(self.element) // _width(element)
        return Value(_b.bitcast(self.ir, _type(element, lanes if lanes > 1 else 0)))

    def where(self, if_true: "Value", if_false: Any) -> "Value":
        return Value(_b.select(self.ir, if_true.ir, if_true.like(if_false).ir))

    def max(self, other: Any) -> "Value":
        return (self > other).where(self, other)

    def min(self, other: Any) -> "Value":
        return (self < other).where(self, other)

    def abs(self) -> "Value":
        return (self.view(I32) & 0x7FFFFFFF).view(F32)


class Variable:
    """A value that a `loop` may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._slot = cgutils.alloca_once(_b, initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(_b.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        _b.store(new.ir, self._slot)


class Array:
    """A C-contiguous array. Indices count its own elements, whatever type is loaded."""

    def __init__(self, data: Any, shape: Sequence[Any]) -> None:
        self._data, self.shape = data, [Value(n) for n in shape]

    def load(self, *index: Any, lanes: int = 0, element: Any = None) -> Value:
        kind = _type(element or self._data.type.pointee, lanes)
        return Value(_b.load(self._address(index, kind), align=1))

    def store(self, value: Value, *index: Any) -> None:
        _b.store(value.ir, self._address(index, value.ir.type), align=1)

    def add(self, value: Value, *index: Any) -> None:
        self.store(self.load(*index, lanes=value.lanes) + value, *index)

    def address(self, *index: Any) -> Value:
        return Value(_b.ptrtoint(self._address(index, I8), I64))

    def _address(self, index: Sequence[Any], kind: Any) -> Any:
        offset = constant(0, I64)
        for size, position in zip(self.shape, index, strict=True):
            offset = offset * size + position
        return _b.bitcast(_b.gep(self._data, [offset.ir], inbounds=True), kind.as_pointer())


def constant(number: Any, element: Any, lanes: int = 0) -> Value:
    numbers = number if isinstance(number, list) else [number] * lanes
    if not numbers:
        return Value(element(number))
    return Value(ir.Constant(ir.VectorType(element, len(numbers)), [element(n) for n in numbers]))


def instruction(name: str, element: Any, lanes: int, *operands: Value) -> Value:
    """Call the LLVM intrinsic `name`, which returns a vector."""
    return Value(_call(name, _type(element, lanes), [operand.ir for operand in operands]))


def prefetch(address: Value) -> None:
    """Ask for a line of memory. It is a hint, so any address is safe."""
    read, into_every_level, data = I32(0), I32(3), I32(1)
    pointer = _b.inttoptr(address.ir, I8.as_pointer())
    _call("llvm.prefetch.p0", ir.VoidType(), [pointer, read, into_every_level, data])


def multiply_add(a: Value, b: Any, c: Any) -> Value:
    """a·b + c in one instruction where there is one, even if the product is used elsewhere."""
    return instruction(f"llvm.fmuladd.v{a.lanes}f32", F32, a.lanes, a, a.like(b), a.like(c))


def loop(start: Any, stop: Value, step: Any = 1) -> Iterator[Value]:
    """`for i in loop(...)` is `range` at run time. Its body is emitted once."""
    with cgutils.for_range_slice(_b, stop.like(start).ir, stop.ir, stop.like(step).ir) as (i, _):
        yield Value(i)


def cases(value: Value, options: Iterable[int]) -> Iterator[int]:
    """`for n in cases(...)` emits its body for each option, and runs the one equal to `value`."""
    end = _b.append_basic_block()
    switch = _b.switch(value.ir, end)
    for option in options:
        switch.add_case(option, block := _b.append_basic_block())
        _b.position_at_end(block)
        yield option
        _b.branch(end)
    _b.position_at_end(end)


def when(condition: Value) -> Any:
    """`with when(...)` is `if` at run time."""
    return _b.if_then(condition.ir)


def vectorized(emit: Callable[..., Value | None]) -> Any:
    """Make `emit` a function that Numba code can call with arrays, integers and floats.

    Scalars arrive as int64 and float32. It may return an int64.
    """

    def typer(_: Any, *arguments: Any) -> Any:
        kinds = [_argument_type(argument) for argument in arguments]
        return types.int64(*kinds), call

    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        groups = []
        for kind, value in zip(signature.args, arguments, strict=True):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, value)
                groups.append([array.data, *cgutils.unpack_tuple(builder, array.shape)])
            else:
                groups.append([value])
        flat = [value for group in groups for value in group]
        kind = ir.FunctionType(I64, [value.type for value in flat])
        function = cgutils.get_or_insert_function(builder.module, kind, f"ffd_{emit.__name__}")
        if function.is_declaration:
            _define(function, emit, [len(group) for group in groups])
        return builder.call(function, flat)

    parameters = inspect.signature(emit).parameters.values()
    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    typer.__name__, typer.__doc__ = emit.__name__, emit.__doc__
    return intrinsic(typer)


def _define(function: Any, emit: Callable[..., Value | None], group_sizes: list[int]) -> None:
    global _b
    function.linkage = "linkonce_odr"  # one copy, however many callers
    function.attributes.add("noinline")
    function.attributes.add("optsize")  # the loops are unrolled already
    _b = ir.IRBuilder(function.append_basic_block())
    flat = iter(function.args)
    groups = [[next(flat) for _ in range(size)] for size in group_sizes]
    result = emit(*(Array(first, rest) if rest else Value(first) for first, *rest in groups))
    _b.ret(I64(0) if result is None else result.ir)


def _argument_type(kind: Any) -> Any:
    if isinstance(kind, types.Array):
        assert kind.layout == "C", "vector code needs contiguous arrays"
        return kind
    return types.float32 if isinstance(kind, types.Float) else types.int64


def _call(name: str, returns: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return _b.call(cgutils.get_or_insert_function(_b.module, kind, name), arguments)


def _type(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def _width(element: Any) -> int:
    return {F16: 16, F32: 32}.get(element) or element.width
