"""Recipes: their typed schema, and how a file and its overrides become one."""

from coppice.config.data import DataConfig, DataEntry
from coppice.config.env import EnvConfig
from coppice.config.evaluation import EvalConfig
from coppice.config.grpo import (
    AdvantageConfig,
    GrpoConfig,
    LossConfig,
    RewardScalingConfig,
    RewardShapingConfig,
)
from coppice.config.metrics import MetricCheck
from coppice.config.optimizer import MegatronSchedule, OptimizerPlan, Stage, StagedSchedule
from coppice.config.policy import GenerationConfig, PolicyConfig, TokenizerConfig
from coppice.config.recipe import Recipe, load_recipe
from coppice.config.schema import CheckpointingConfig, ClusterConfig, Config, LoggerConfig

__all__ = [
    "AdvantageConfig",
    "CheckpointingConfig",
    "ClusterConfig",
    "Config",
    "DataConfig",
    "DataEntry",
    "EnvConfig",
    "EvalConfig",
    "GenerationConfig",
    "GrpoConfig",
    "LoggerConfig",
    "LossConfig",
    "MegatronSchedule",
    "MetricCheck",
    "OptimizerPlan",
    "PolicyConfig",
    "Recipe",
    "RewardScalingConfig",
    "RewardShapingConfig",
    "Stage",
    "StagedSchedule",
    "TokenizerConfig",
    "load_recipe",
]
