"""Function pointers and compiler hints that reduce compilation time.

Numba optimises a function again inside each of its callers, and compiles it whether or not it will run. A function
that is called by its address is compiled once, and only when a job needs it.
"""

from typing import Any

import numba
from numba import types
from numba.extending import intrinsic


def get_function_address(function: Any, *example_arguments: Any) -> int:
    """Compile `function`, which returns None, for the types of `example_arguments`, and return its address."""
    argument_types = tuple(map(numba.typeof, example_arguments))
    function.compile(argument_types)
    result = function.overloads[argument_types]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


@intrinsic
def call_function_pointer(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the function at `address`, from `get_function_address`, with the tuple `arguments`. Types are unchecked."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        argument_types, convention = tuple(arguments), context.call_conv
        function = builder.inttoptr(args[0], convention.get_function_type(types.none, argument_types).as_pointer())
        values = [builder.extract_value(args[1], k) for k in range(len(argument_types))]
        convention.call_function(builder, function, types.none, argument_types, values)

    return types.void(types.int64, arguments), emit_ir


@intrinsic
def disable_loop_unrolling(typing: Any) -> Any:
    """Stop LLVM from unrolling or vectorising the calling function's loops, which compiles slowly and gains nothing."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.add("optsize")

    return types.void(), emit_ir
