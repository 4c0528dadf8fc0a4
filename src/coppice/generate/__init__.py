"""The built-in generator."""

from coppice.generate.engine import Generator, Request, Stopping

__all__ = ["Generator", "Request", "Stopping"]
