"""Call a kernel through a pointer, and compile it only when it is first called.

numba copies a callee into each caller, and optimises it there again, whether or not it ever runs.
Behind a pointer it is compiled once. The pointers lie in tables that compiled code finds by name, so
callers can still be cached on disk.
"""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.experimental import structref
from numba.extending import intrinsic

_KEPT: list = []  # compiled code holds their addresses, so they must live


def table(name: str, signature: Any, size: int, kernel: Callable[[int], Any]) -> Any:
    """Return ``call(k, arguments)``, for use in kernels. It runs ``kernel(k)`` on a tuple."""
    pointers = (ctypes.c_void_p * (size + 1))()  # the last one is to ``link``

    def link(k: int) -> None:
        """Fill in a pointer."""
        (dispatcher := kernel(k)).compile(signature.args)  # as a call would: one cache serves both
        _KEPT.append(dispatcher)
        compiled = dispatcher.overloads[signature.args]
        assert compiled.signature.return_type == signature.return_type
        pointers[k] = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)

    pointers[size], symbol = id(link), f"pymc_tall_{name}"
    binding.add_symbol(symbol, ctypes.addressof(pointers))
    _KEPT.append(link)

    def generate(context: Any, builder: Any, call_signature: Any, values: Any) -> Any:
        word, (k, packed) = cgutils.intp_t, values
        first = builder.module.globals.get(symbol) or ir.GlobalVariable(
            builder.module, word, symbol
        )
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", k, word(size))):
            context.call_conv.return_user_exc(builder, RuntimeError, (f"{name} is too short",))
        pointer, linker = (builder.gep(first, [index]) for index in (k, word(size)))
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(pointer))):
            _call_python(context, builder, builder.load(linker), k)
        given = zip(cgutils.unpack_tuple(builder, packed), call_signature.args[1], signature.args)
        arguments = [context.cast(builder, *each) for each in given]
        kind = context.call_conv.get_function_type(signature.return_type, signature.args)
        callee = builder.inttoptr(builder.load(pointer), kind.as_pointer())
        status, result = context.call_conv.call_function(
            builder, callee, signature.return_type, signature.args, arguments
        )
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return result

    @intrinsic
    def call(typing_context: Any, k: Any, arguments: Any) -> Any:
        return signature.return_type(types.intp, arguments), generate

    return call


def _call_python(context: Any, builder: Any, address: Any, number: Any) -> None:
    """Call the Python function at an address. Whatever it raises, the kernel raises too.

    A ctypes callback would not do: it swallows an exception, and a signal can raise one anywhere.
    """
    python = context.get_python_api(builder)
    lock = python.gil_ensure()
    argument = python.long_from_ssize_t(number)
    result = python.call_function_objargs(builder.inttoptr(address, python.pyobj), [argument])
    python.decref(argument)
    python.decref(result)
    python.gil_release(lock)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
        context.call_conv.return_exc(builder)


def linked(kernel: Any, signature: Any) -> Any:
    """Return ``call(0, arguments)``, by which other kernels reach ``kernel``."""
    return table(kernel.__qualname__, signature, 1, lambda _: kernel)


class Pointer(types.WrapperAddressProtocol):
    """A compiled function that returns vectors, as a value that a kernel can hold and call."""

    def __init__(self, dispatcher: Any, signature: Any, made_from: tuple) -> None:
        self._signature, self._made_from = signature, made_from
        starred = inspect.getfullargspec(dispatcher.py_func).varargs  # where PyTensor can cache it
        arguments = (types.Tuple(signature.args),) if starred else signature.args
        dispatcher.compile(arguments)
        compiled = dispatcher.overloads[arguments]
        returned = compiled.signature.return_type
        if len(returned) != len(signature.return_type) or any(
            (array.dtype, array.ndim) != (types.float64, 1) for array in returned
        ):
            raise TypeError(f"The function returns {returned}, not {signature.return_type}")
        name = compiled.fndesc.llvm_cfunc_wrapper_name
        self._address = compiled.library.get_pointer_to_function(name)

    def __wrapper_address__(self) -> int:
        return self._address

    def signature(self) -> Any:
        """Tell numba the function's type."""
        return self._signature

    def __reduce__(self) -> tuple:
        # An address means nothing in another process: compile there, from the cache.
        return type(self), self._made_from


@structref.register
class _BoxType(types.StructRef):
    pass


class Box(structref.StructRefProxy):
    """Holds a ``value`` in the form in which kernels read it, so it is converted only once."""


structref.define_proxy(Box, _BoxType, ["value"])


def box_of(kind: Any) -> Any:
    """Return numba's type of a box that holds a value of the given type."""
    return _BoxType([("value", kind)])


@intrinsic
def address_of(typing_context: Any, struct: Any) -> Any:
    """Return a structref's address. An array of those compiles far sooner than a typed list."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = cgutils.create_struct_proxy(struct)(context, builder, values[0]).meminfo
        return builder.ptrtoint(memory, cgutils.intp_t)

    return types.intp(struct), generate


@intrinsic
def at_address(typing_context: Any, kind: Any, address: Any) -> Any:
    """Return the structref at an address. Something else must keep it alive."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        struct = cgutils.create_struct_proxy(kind.instance_type)(context, builder)
        struct.meminfo = builder.inttoptr(values[1], struct.meminfo.type)
        context.nrt.incref(builder, kind.instance_type, struct._getvalue())
        return struct._getvalue()

    return kind.instance_type(kind, types.intp), generate
