"""Import a function or class that a recipe names."""

import hashlib
import importlib
import os
import sys
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from coppice.errors import InputError

SOURCES: dict[Path, bytes] = {}  # each file as it was last imported


def import_object(spec: str, key: str, sources: Mapping[Path, bytes] | None = None) -> Any:
    """Import `file.py:name`, `package.module:name` or `package.module.name`, given at the recipe's `key`.

    A file that is among `sources` is taken from there, whatever it holds by now.
    """
    where, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not where or not name or (name == "py" and ":" not in spec):
        raise InputError.at(key, f"write {spec} as file.py:name or package.module:name.")
    if where.endswith(".py") and not os.path.isfile(os.path.expanduser(where)):
        raise InputError.at(key, f"there is no file {where} (the working directory is {Path.cwd()}).")
    try:
        module = _import_file(Path(where), sources or {}) if where.endswith(".py") else _import_module(where)
    except (Exception, SystemExit) as error:
        raise InputError.at(key, f"importing {where} failed: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [n for n, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        message = f"{where} has no {name}. It defines: {', '.join(own) or 'nothing'}."
        raise InputError.at(key, message) from None


def _import_module(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path, sources: Mapping[Path, bytes]) -> ModuleType:
    path = path.expanduser().resolve()
    source = SOURCES[path] = sources.get(path) or path.read_bytes()
    # Named by place and content, so that two files called rewards.py, or an edited one, stay apart.
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        _search(path.parent)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search(folder: Path) -> None:
    """Let the user's code import its neighbours, without letting them shadow installed packages."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
