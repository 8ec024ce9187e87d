"""Makes Triton's interpreter several times faster, without changing what it computes."""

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
