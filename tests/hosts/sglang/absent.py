"""Placeholders for the GPU packages that SGLang imports and the tests do not install. Nothing of SGLang is replaced."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGES = ("compressed_tensors", "flashinfer", "sgl_kernel", "torchvision", "tvm_ffi")


def _make_up_member(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    setattr(owner, name, placeholder(name))
    return getattr(owner, name)


class Placeholder(type):
    """A class, since SGLang subclasses some of these names, annotates with others, and decorates with a few."""

    __getattr__ = _make_up_member

    def __call__(cls, *arguments, **keywords):
        return placeholder(cls.__name__)


def placeholder(name):
    return Placeholder(name, (), {})


class _Module(ModuleType):
    __getattr__ = _make_up_member


def _needs_sgl_kernel(*arguments):
    raise ModuleNotFoundError("sgl_kernel is not installed")


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            if frame.f_code.co_name == "find_spec":  # only asks whether the package is installed
                return None
            frame = frame.f_back
        if name.partition(".")[0] in PACKAGES and frame.f_globals["__name__"].startswith("sglang."):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        if module.__name__ == "sgl_kernel":  # the plugin hooks it, and SGLang hooks only functions
            module.merge_state_v2 = _needs_sgl_kernel


def install():
    """Last among the finders, so a package that is installed is the real one."""
    sys.meta_path.append(_Finder())
