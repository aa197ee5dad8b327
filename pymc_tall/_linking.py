"""Call a kernel through a pointer, and compile it only when it is first called.

numba copies a callee into each caller, and optimises it there again, whether or not it ever runs.
Behind a pointer it is compiled once. The pointers lie in tables that compiled code finds by name, so
callers can still be cached on disk.
"""

import ctypes
import traceback
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_KEPT: list = []  # compiled code holds their addresses, so they must live


def table(name: str, signature: Any, size: int, kernel: Callable[[int], Any]) -> Any:
    """Return ``call(k, arguments)``, for use in kernels. It runs ``kernel(k)`` on a tuple."""
    pointers = (ctypes.c_void_p * (size + 1))()  # the last one is to ``link``

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    def link(k: int) -> int:
        """Fill in a pointer. No exception can cross compiled code, so return a number for it."""
        try:
            (dispatcher := kernel(k)).compile(signature)
            compiled = dispatcher.overloads[signature.args]
            pointers[k] = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
            _KEPT.append(dispatcher)
        except KeyboardInterrupt:
            return 1
        except Exception:
            traceback.print_exc()
            return 2
        return 0

    pointers[size], symbol = ctypes.cast(link, ctypes.c_void_p), f"pymc_tall_{name}"
    binding.add_symbol(symbol, ctypes.addressof(pointers))
    _KEPT.append(link)

    def generate(context: Any, builder: Any, call_signature: Any, values: Any) -> Any:
        word, (k, packed) = cgutils.intp_t, values
        first = builder.module.globals.get(symbol) or ir.GlobalVariable(
            builder.module, word, symbol
        )

        def raise_if(condition: Any, *error: Any) -> None:
            with cgutils.if_unlikely(builder, condition):
                context.call_conv.return_user_exc(builder, *error)

        raise_if(
            builder.icmp_unsigned(">=", k, word(size)), RuntimeError, (f"{name} is too short",)
        )
        pointer, linker = (builder.gep(first, [index]) for index in (k, word(size)))
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(pointer))):
            kind = ir.FunctionType(word, [word]).as_pointer()
            outcome = builder.call(builder.inttoptr(builder.load(linker), kind), [k])
            raise_if(builder.icmp_signed("==", outcome, word(1)), KeyboardInterrupt)
            raise_if(
                cgutils.is_not_null(builder, outcome), RuntimeError, (f"{name} did not compile",)
            )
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


def linked(kernel: Any, signature: Any) -> Any:
    """Return ``call(0, arguments)``, by which other kernels reach ``kernel``."""
    return table(kernel.py_func.__qualname__, signature, 1, lambda _: kernel)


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
