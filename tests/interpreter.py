"""Makes Triton's interpreter several times faster, without changing what it computes."""

import dataclasses

from triton.language import core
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
