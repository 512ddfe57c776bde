"""Makes Triton's interpreter compute bf16 and fp8 as a GPU does.

As of Triton 3.9 it multiplies the raw bits of bf16, truncates when it rounds to bf16, misrounds
fp8, gives a comparison its operands' type, and takes arithmetic on a constant and a tensor for a
constant; 3.6 also cannot loop to a run-time bound, divide by a constant that came in a tuple, point
to AMD's fp8, or run `dot_scaled`. The fixes hold only while one of our kernels runs.
"""

import operator
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from moe.formats import e2m1

# The types that numpy lacks: torch's equivalent, and the integer type that stores each.
_EMULATED = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    tl.float8e4b8: (torch.float8_e4m3fnuz, torch.uint8),
}
_Builder = interpreter.InterpreterBuilder
_stock_cast, _stock_binary, _stock_dot = _Builder.cast_impl, _Builder.binary_op, _Builder.create_dot
_stock_tensor_methods, _stock_argument = interpreter._patch_lang_tensor, interpreter._implicit_cvt
_stock_core, _stock_language = interpreter._patch_lang_core, interpreter._patch_lang
_TURN = threading.RLock()  # The interpreter keeps its state in globals, so threads take turns.


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    with _TURN, ExitStack() as stack:
        stack.enter_context(
            patch.multiple(
                interpreter,
                _patch_lang=partial(_language, {}),
                _patch_lang_tensor=_tensor_methods,
                _patch_lang_core=_core,
                _implicit_cvt=_argument,
            )
        )
        stack.enter_context(
            patch.multiple(
                _Builder, cast_impl=_cast, create_fp_to_fp=_cast, binary_op=_binary, create_dot=_dot
            )
        )
        stack.enter_context(patch.object(_Builder, "create_dot_scaled", _dot_scaled, create=True))
        stack.enter_context(patch.multiple(tl.constexpr, **_ARITHMETIC))
        stack.enter_context(np.errstate(all="ignore"))  # Masked lanes may hold anything.
        yield


def _language(patched: dict[int, Any], function: Any) -> Any:
    """Patch each module once a launch. Doing so in every call takes most of the run time."""
    module = id(function.__globals__)
    if module not in patched:
        patched[module] = _stock_language(function)
    return patched[module]


def _decoded(handle: Any) -> Any:
    if (types := _EMULATED.get(handle.dtype.scalar)) is None:
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(types[0]).float()
    return interpreter.TensorHandle(values.numpy(), tl.float32)


def _encoded(handle: Any, dtype: Any) -> Any:
    emulated, storage = _EMULATED[dtype]
    values = torch.from_numpy(np.array(handle.data, dtype=np.float32))
    if storage == torch.uint8:  # The hardware saturates.
        values = values.clamp(torch.finfo(emulated).min, torch.finfo(emulated).max)
    return interpreter.TensorHandle(values.to(emulated).view(storage).numpy(), dtype)


def _cast(builder: Any, source: Any, dtype: Any, rounding: Any = None) -> Any:
    if dtype.scalar in _EMULATED:
        return _encoded(_decoded(source), dtype.scalar)
    return _stock_cast(builder, _decoded(source), dtype)


def _binary(builder: Any, left: Any, right: Any, function: Any) -> Any:
    result = _stock_binary(builder, _decoded(left), _decoded(right), function)
    if result.data.dtype == np.bool_:
        return interpreter.TensorHandle(result.data, tl.int1)
    return _encoded(result, left.dtype.scalar) if left.dtype.scalar in _EMULATED else result


def _leaving_tensors(name: str) -> Any:
    """A constant's operator, whose result stays a tensor if the other operand is one."""
    stock, plain = getattr(tl.constexpr, name), getattr(operator, name)

    def method(constant: Any, other: Any) -> Any:
        if isinstance(other, tl.tensor):
            return plain(constant.value, other)
        return stock(constant, other)

    return method


_ARITHMETIC = {
    name: _leaving_tensors(name) for name in ("__add__", "__sub__", "__mul__", "__truediv__")
}


def _dot(builder: Any, left: Any, right: Any, *rest: Any) -> Any:
    return _stock_dot(builder, _decoded(left), _decoded(right), *rest)


def _dot_scaled(builder: Any, left: Any, scales: Any, _: Any, right: Any, *rest: Any) -> Any:
    """For e2m1 or e4m3 values with scales on the left, and 16-bit floats on the right."""
    packed = left.dtype.scalar == tl.uint8
    values = e2m1.decode(torch.tensor(left.data)).numpy() if packed else _decoded(left).data
    factors = np.exp2(scales.data.astype(np.float32) - 127).repeat(32, 1)
    product = (values * factors) @ _decoded(right).data.astype(np.float32)
    return interpreter.TensorHandle(product + rest[-1].data, tl.float32)


def _tensor_methods(tensor: Any, scope: Any) -> None:
    _stock_tensor_methods(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _core(language: Any, scope: Any) -> None:
    _stock_core(language, scope)
    stock = language.dtype.to_ir

    def to_ir(dtype: Any, builder: Any) -> Any:
        return dtype if dtype.name == "fp8e4b8" else stock(dtype, builder)

    scope.set_attr(language.dtype, "to_ir", to_ir)


def _argument(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else _stock_argument(value)
