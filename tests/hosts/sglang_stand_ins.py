"""Stands in for two compiled packages that SGLang imports, and that PyPI has only for CUDA.

setup_sglang.py has every process of its environment import this.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# The last calls torchvision while it is imported.
ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


def assign_req_to_token_pool_cpu(rows, table, starts, ends, cells, width):
    """SGLang's scheduler writes new cells to its table with this kernel."""
    for row, start, own in zip(rows, starts, cells.split((ends - starts).tolist()), strict=True):
        table[row, start : start + len(own)] = own


def copy_all_layer_kv_cache_cpu(pools, strides, targets, sources):
    """SGLang warms this kernel up by copying a cell onto itself."""
    assert targets.equal(sources)


class _Absent(ModuleType):
    """Has every name. All but those two raise when they are called."""

    assign_req_to_token_pool_cpu = staticmethod(assign_req_to_token_pool_cpu)
    copy_all_layer_kv_cache_cpu = staticmethod(copy_all_layer_kv_cache_cpu)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *arguments, **keywords):
        raise NotImplementedError(f"{self.__name__} isn't built in this environment")


class _Finder:
    def find_spec(self, name, path, target=None):
        if not name.startswith(ABSENT):
            return None
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith("importlib"):
            frame = frame.f_back
        # transformers must see that torchvision is missing.
        is_for_sglang = frame.f_globals["__name__"].startswith("sglang.")
        return ModuleSpec(name, self, is_package=True) if is_for_sglang else None

    def create_module(self, spec):
        return _Absent(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _Finder())
