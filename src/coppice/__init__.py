"""Post-training for language models."""

from typing import TYPE_CHECKING, Any

from coppice.errors import InputError, Interrupted, RunError

if TYPE_CHECKING:
    from coppice.api import check, evaluate, export, rescore, run, write_report

__all__ = [
    "InputError",
    "Interrupted",
    "RunError",
    "check",
    "evaluate",
    "export",
    "rescore",
    "run",
    "write_report",
]


def __getattr__(name: str) -> Any:
    # Imported at first use, so that `coppice --help` and the reward workers start quickly.
    if name in __all__:
        from coppice import api

        return getattr(api, name)
    raise AttributeError(f"module 'coppice' has no attribute {name!r}")
