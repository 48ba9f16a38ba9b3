"""Imports a generated package from a folder, whatever else in the process has its name."""

import importlib.util
import itertools
import sys
from pathlib import Path
from types import ModuleType

_serial_numbers = itertools.count(1)


def import_package(folder: Path) -> ModuleType:
    """The package gets a name that nothing else in the process has, or will have.

    Its pipeline's name may well be that of another build, or of one of the user's modules.
    """
    name = f"_nestc_{folder.name}_{next(_serial_numbers)}"
    found = importlib.util.spec_from_file_location(name, folder.absolute() / "__init__.py")
    assert found and found.loader
    sys.modules[name] = package = importlib.util.module_from_spec(found)
    found.loader.exec_module(package)
    return package
