"""The built-in generator."""

from coppice.generate.engine import Generating, Generator, Request, Stopping

__all__ = ["Generating", "Generator", "Request", "Stopping"]
