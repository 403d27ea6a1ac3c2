"""With this folder on PYTHONPATH, every process finds a GPU, for which the CPU stands in.

That runs all that decides, records and loads for a GPU. It shows nothing of CUDA itself.
"""

import importlib.abc
import importlib.machinery
import sys


def with_a_gpu(module):
    module.this_gpu = lambda: module.Gpu("A stand-in")


def on_the_cpu(module):
    module.gpu_library, module.Cuda = lambda: "PyTorch", module.Device


def in_its_place(module):
    """To torch, cpu:0 is the CPU. To modelport, it is another device."""
    module.wanted_device = module.device_of = lambda *_: module.torch.device("cpu", 0)


CHANGES = {
    "modelport.runtime.system.gpu": with_a_gpu,
    "modelport.runtime.engines.torch.cuda": on_the_cpu,
    "modelport.backends.torch.source.devices": in_its_place,
}


class Changing(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        CHANGES[self.name](module)


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in CHANGES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = Changing(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder())
