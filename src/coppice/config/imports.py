"""Import a function or class that a recipe names."""

import hashlib
import importlib
import os
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from coppice.errors import InputError


def import_object(spec: str, key: str) -> Any:
    """Import `file.py:name`, `package.module:name` or `package.module.name`, given at the recipe's `key`."""
    where, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not where or not name or (name == "py" and ":" not in spec):
        raise InputError.at(key, f"write {spec} as file.py:name or package.module:name.")
    if where.endswith(".py") and not os.path.isfile(os.path.expanduser(where)):
        raise InputError.at(key, f"there is no file {where} (the working directory is {Path.cwd()}).")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    except (Exception, SystemExit) as error:
        raise InputError.at(key, f"importing {where} failed: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [n for n, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise InputError.at(
            key, f"{where} has no {name}. It defines: {', '.join(own) or 'nothing'}."
        ) from None


def _import_module(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    # Named by place and content, so that two files called rewards.py, or an edited one, stay apart.
    source = path.read_bytes()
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
