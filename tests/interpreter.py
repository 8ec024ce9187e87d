"""Makes Triton's interpreter several times faster, without changing what it computes, and mends two of its faults."""

import dataclasses

from triton.language import core, semantic
from triton.runtime import interpreter


def patch_once_per_launch():
    """The interpreter swaps in its own `triton.language` anew at every call of a device function. Once is enough."""
    patch_language, launch, seen = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_unless_seen(function):
        if function.__module__ in seen:
            return None
        seen.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments, **options):
        seen.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_unless_seen, launch_afresh


def remember_types():
    """Every operation builds its result's type, and a table of NumPy's dtypes, from nothing."""
    build, numpy_dtype, built, numpy_dtypes = core.block_type.__init__, interpreter._get_np_dtype, {}, {}

    def build_once(self, element_ty, shape):
        key = element_ty.name, getattr(element_ty, "const", None), *[getattr(size, "value", size) for size in shape]
        if key not in built:
            build(self, element_ty, shape)
            built[key] = dict(vars(self))
        vars(self).update(built[key])

    def look_up_once(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    core.block_type.__init__, interpreter._get_np_dtype = build_once, look_up_once


def remember_shapes():
    """Every tensor builds its shape, and that tuple's type, from nothing."""
    build, built = core.tensor.__init__, {}

    def build_once(self, handle, type):
        shape = type.shape if type.is_block() else ()
        key = tuple([getattr(size, "value", size) for size in shape])
        if key not in built:
            build(self, handle, type)
            built[key] = dict(vars(self))
        vars(self).update(built[key], handle=handle, type=type, dtype=type.scalar)

    core.tensor.__init__ = build_once


def skip_unread_overflow_checks():
    """Each integer operation is repeated in 64 bits for an assertion that the interpreter drops, unless it debugs."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def keep_comparisons_boolean():
    """A scalar comparison takes its operands' dtype when it is broadcast, and Triton 3.9 refuses that as a mask."""
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_as_boolean(self, result_type, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, core.int1)
        return splat(self, result_type, scalar)

    interpreter.InterpreterBuilder.create_splat = splat_as_boolean


def unwrap_tensors():
    """A constant plus a tensor is a tensor wrapped as a constant, which Triton 3.9 no longer unwraps."""
    to_tensor = semantic.TritonSemantic.to_tensor

    def to_tensor_unwrapped(self, x, check_type=True):
        wrapped = isinstance(x, core.constexpr) and isinstance(x.value, core.tensor)
        return x.value if wrapped else to_tensor(self, x, check_type)

    semantic.TritonSemantic.to_tensor = to_tensor_unwrapped


def patch():
    patch_once_per_launch()
    remember_types()
    remember_shapes()
    skip_unread_overflow_checks()
    keep_comparisons_boolean()
    unwrap_tensors()
