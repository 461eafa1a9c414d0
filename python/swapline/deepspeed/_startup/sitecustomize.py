"""Python runs this at start-up when its folder is on PYTHONPATH.

It installs the drop-in once DeepSpeed is imported, so other programs load nothing more.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from types import ModuleType


class InstallingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        importlib.import_module("swapline.deepspeed").install()


class DeepSpeedFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "deepspeed":
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                if spec.origin is not None:
                    spec.loader = InstallingLoader(name, spec.origin)
                return spec
        return None


def run_hidden_sitecustomize() -> None:
    """Python runs only the first on its path, and the system may have one too."""
    folders = [os.path.abspath(entry) for entry in sys.path]
    later = folders[folders.index(os.path.dirname(os.path.abspath(__file__))) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, DeepSpeedFinder())
    run_hidden_sitecustomize()
