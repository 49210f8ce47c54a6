"""A small notation for writing vector code as LLVM IR.

The kernel's functions run once, at compile time, and each operation on a `Value` emits an
instruction. So Python's own loops and `if` cost nothing later, while `ir.loop` and `ir.when` emit
branches.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from itertools import accumulate
from operator import mul
from threading import Lock
from typing import Any, TypeAlias

from llvmlite import ir

integer = ir.IntType  # the type of that many bits
I1, I8, I16, I32, I64 = map(integer, (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
# Small floats are held as integers, until `lanes.floats` widens them.
ELEMENTS = {"int8": I8, "fp8": I8, "float16": I16, "bfloat16": I16, "int32": I32, "int64": I64}
ELEMENTS |= {"int16": I16, "float32": F32, "float64": F64}

Index: TypeAlias = "int | Value"  # known at compile time, or only at run time

_b: Any = None  # the builder of the function being emitted
_EMITTING = Lock()


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Any], "Value"]:
    def emit(self: "Value", other: Any) -> "Value":
        name = on_floats if self.is_float else on_integers
        return Value(getattr(_b, name)(self.ir, self.like(other).ir))

    return emit


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def emit(self: "Value", other: Any) -> "Value":
        compare = _b.fcmp_ordered if self.is_float else _b.icmp_signed
        return Value(compare(symbol, self.ir, self.like(other).ir))

    return emit


class Value:
    """A scalar or a vector. The right operand may be a number or a scalar: it is broadcast."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        self.lanes = getattr(value.type, "count", 0)
        self.element = getattr(value.type, "element", value.type)
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __truediv__ = _operator("sub", "fsub"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # of numbers that are not negative
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, shift_signed = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known at compile time: use `when` or `where`")

    def like(self, other: Any) -> "Value":
        """A number or a scalar, with this value's type and lanes."""
        if not isinstance(other, Value):
            return constant(other, self.element, self.lanes)
        return other.broadcast(self.lanes) if self.lanes and not other.lanes else other

    def broadcast(self, lanes: int) -> "Value":
        return vector([self]).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """A vector of these lanes. Those of `other` are numbered after this one's."""
        mask = constant(list(lanes), I32)
        return Value(_b.shuffle_vector(self.ir, (self if other is None else other).ir, mask.ir))

    def lane(self, index: int) -> "Value":
        return Value(_b.extract_element(self.ir, I32(index)))

    def to(self, element: ir.Type, signed: bool = True) -> "Value":
        """Convert each lane."""
        wider = bits_of(element) > bits_of(self.element)
        if self.is_float:
            convert = _b.fpext if wider else _b.fptrunc
        elif not isinstance(element, ir.IntType):
            convert = _b.sitofp
        else:
            convert = (_b.sext if signed else _b.zext) if wider else _b.trunc
        return Value(convert(self.ir, _type(element, self.lanes)))

    def view(self, element: ir.Type) -> "Value":
        """The same bits as lanes of another type."""
        lanes = max(1, self.lanes) * bits_of(self.element) // bits_of(element)
        is_scalar = lanes == 1 and (self.lanes != 1 or self.element == I1)
        return Value(_b.bitcast(self.ir, _type(element, 0 if is_scalar else lanes)))

    def where(self, if_true: "Value", if_false: Any) -> "Value":
        return Value(_b.select(self.ir, if_true.ir, if_true.like(if_false).ir))

    def max(self, other: Any) -> "Value":
        return (self > other).where(self, other)

    def min(self, other: Any) -> "Value":
        return (self < other).where(self, other)

    def apply(self, name: str, *others: "Value") -> "Value":
        """An LLVM intrinsic that keeps the type, such as "fabs", "log2" or "ctpop"."""
        lanes = f"v{self.lanes}" if self.lanes else ""
        name = f"llvm.{name}.{lanes}{'f' if self.is_float else 'i'}{bits_of(self.element)}"
        return instruction(name, self.element, self.lanes, self, *others)


class Variable:
    """A value that a `loop` may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._slot = _on_stack(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(_b.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        _b.store(new.ir, self._slot)


class Array:
    """Numbers of a `kind` in ELEMENTS. It knows its strides, in bytes, and not where it ends."""

    def __init__(self, data: Value, kind: str, strides: Sequence[Any]) -> None:
        self.data, self.kind, self.strides = data, kind, tuple(strides)

    @classmethod
    def at(cls, address: Value, kind: str, *rows: Any) -> "Array":
        """A contiguous array of shape [any, *rows]."""
        return cls(Value(_b.inttoptr(address.ir, I8.as_pointer())), kind, ()).seen_as(kind, *rows)

    @classmethod
    def on_stack(cls, kind: str, count: int) -> "Array":
        memory = _on_stack(ir.ArrayType(ELEMENTS[kind], count))
        return cls(Value(_b.bitcast(memory, I8.as_pointer())), kind, [size_of(kind)])

    def seen_as(self, kind: str, *rows: Any) -> "Array":
        strides = accumulate(reversed(rows), mul, initial=size_of(kind))
        return Array(self.data, kind, list(strides)[::-1])

    def __getitem__(self, index: Any) -> "Array":
        """As in NumPy, with `:` and `start:` as the only slices."""
        index = index if isinstance(index, tuple) else (index,)
        kept = []
        known = 0
        offsets = []
        for i, stride in zip(index, self.strides, strict=False):
            if isinstance(i, slice):
                i = 0 if i.start is None else i.start
                kept.append(stride)
            if isinstance(offset := i * stride, Value):
                offsets.append(offset.ir)
            else:
                known += offset
        data = self.data.ir
        if known:
            offsets.append(I64(known))
        for offset in offsets:
            data = _b.gep(data, [offset])
        return Array(Value(data), self.kind, (*kept, *self.strides[len(index) :]))

    def load(self, *index: Any, lanes: int = 0, element: ir.Type = None) -> Value:
        kind = _type(element or ELEMENTS[self.kind], lanes)
        return Value(_b.load(self._pointer(index, kind), align=1))

    def store(self, value: Value, *index: Any) -> None:
        _b.store(value.ir, self._pointer(index, value.ir.type), align=1)

    def add(self, value: Value, *index: Any) -> None:
        self.store(self.load(*index, lanes=value.lanes) + value, *index)

    def count_up(self) -> Value:
        """Add 1 to the first number, safely among threads. Returns what it was."""
        return Value(_b.atomic_rmw("add", self._pointer((), I64), I64(1), "monotonic"))

    def prefetch(self, *index: Any) -> None:
        """Ask for a line of memory. It is a hint, so any index is safe."""
        read, into_every_level, data = I32(0), I32(3), I32(1)
        pointer = self._pointer(index, I8)
        _call("llvm.prefetch.p0", ir.VoidType(), [pointer, read, into_every_level, data])

    def _pointer(self, index: tuple, kind: ir.Type) -> Any:
        return _b.bitcast(self[index].data.ir, kind.as_pointer())


def bits_of(element: ir.Type) -> int:
    return {F16: 16, F32: 32, F64: 64}.get(element) or element.width


def size_of(kind: str) -> int:
    return bits_of(ELEMENTS[kind]) // 8


def constant(number: Any, element: ir.Type = I64, lanes: int = 0) -> Value:
    if isinstance(number, list):
        return Value(ir.VectorType(element, len(number))(number))
    return Value(_type(element, lanes)(number))


def table(name: str, data: bytes) -> Array:
    """Bytes that are compiled in."""
    kind = ir.ArrayType(I8, len(data))
    found = ir.GlobalVariable(_b.module, kind, _b.module.get_unique_name(name))
    found.initializer = kind(bytearray(data))
    found.linkage = "private"
    found.global_constant = True
    return Array(Value(_b.bitcast(found, I8.as_pointer())), "int8", [1])


def vector(scalars: Sequence[Value]) -> Value:
    result = ir.Constant(ir.VectorType(scalars[0].element, len(scalars)), None)
    for i, scalar in enumerate(scalars):
        result = _b.insert_element(result, scalar.ir, I32(i))
    return Value(result)


def instruction(name: str, element: ir.Type, lanes: int, *operands: Value) -> Value:
    """Call the LLVM intrinsic `name`."""
    return Value(_call(name, _type(element, lanes), [operand.ir for operand in operands]))


def multiply_add(a: Value, b: Any, c: Any) -> Value:
    """a·b + c, in one instruction where there is one. Plain `*` and `+` round twice."""
    return a.apply("fmuladd", a.like(b), a.like(c))


def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in as_long_as(...)` is `while` at run time. Its body is emitted once."""
    test, body, end = (_b.append_basic_block() for _ in range(3))
    _b.branch(test)
    _b.position_at_end(test)
    _b.cbranch(condition().ir, body, end)
    _b.position_at_end(body)
    yield
    _b.branch(test)
    _b.position_at_end(end)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """`for i in loop(...)` is `range` at run time."""
    i = Variable(start if isinstance(start, Value) else constant(start))
    for _ in as_long_as(lambda: i.value < stop):
        yield i.value
        i.value += step


def unrolled(stop: int, step: int, most: int = 4) -> Iterable[Any]:
    """`range` from 0 if that has at most `most` turns, and else a `loop`."""
    return range(0, stop, step) if stop <= most * step else loop(0, stop, step)


def when(condition: Value) -> AbstractContextManager:
    """`with when(...)` is `if` at run time."""
    return _b.if_then(condition.ir)


def subroutine(emit: Callable[..., None]) -> Callable[..., None]:
    """Emit a function's code once, however many callers it has, and let profilers see its name.

    Values and arrays, alone or in tuples, are passed at run time. Each choice of the other
    arguments gets a copy.
    """

    @wraps(emit)
    def call(*arguments: Any) -> None:
        values: list[Any] = []

        def noted(x: Value) -> str:
            values.append(x.ir)
            return str(x.ir.type)

        key = _mapped(arguments, noted, lambda *array: array)
        copies = vars(_b.module).setdefault("copies", {})
        if (emit, key) not in copies:
            kinds = [value.type for value in values]
            with _function(_b.module, emit.__name__, kinds) as function:
                function.linkage = "internal"
                copies[emit, key] = function
                function.attributes.add("noinline")
                given = iter(function.args)
                emit(*_mapped(arguments, lambda _: Value(next(given)), Array))
        _b.call(copies[emit, key], values)

    return call


def program(emit: Callable[[Value, Value, Value], None]) -> str:
    """The text of a module whose function "main" takes three int64."""
    with _EMITTING, _function(module := ir.Module(), "main", [I64] * 3) as function:
        emit(*map(Value, function.args))
    return str(module)


@contextmanager
def _function(module: ir.Module, name: str, kinds: list[Any]) -> Iterator[Any]:
    global _b
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), kinds), module.get_unique_name(name)
    )
    function.attributes.add("nounwind")
    outer = _b
    _b = ir.IRBuilder(function.append_basic_block())
    try:
        yield function
        _b.ret_void()
    finally:
        _b = outer


def _mapped(x: Any, on_value: Callable[[Value], Any], on_array: Callable[..., Any]) -> Any:
    """Rebuild nested tuples, with their values and arrays replaced."""
    if isinstance(x, Value):
        return on_value(x)
    if isinstance(x, Array):
        return on_array(*_mapped((x.data, x.kind, x.strides), on_value, on_array))
    if isinstance(x, tuple):
        items = [_mapped(item, on_value, on_array) for item in x]
        return type(x)(*items) if type(x) is not tuple else tuple(items)
    return x


def _on_stack(kind: ir.Type) -> Any:
    with _b.goto_block(entry := _b.function.entry_basic_block):
        _b.position_at_start(entry)
        return _b.alloca(kind)


def _call(name: str, returns: ir.Type, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return _b.call(_b.module.globals.get(name) or ir.Function(_b.module, kind, name), arguments)


def _type(element: ir.Type, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element
