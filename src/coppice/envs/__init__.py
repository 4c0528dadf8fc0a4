"""Environments: what scores a reply."""

from coppice.envs.environments import Env, Environments

__all__ = ["Env", "Environments"]
