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
from coppice.config.logger import LoggerConfig
from coppice.config.lora import LoraConfig
from coppice.config.metrics import MetricCheck
from coppice.config.optimizer import MegatronSchedule, OptimizerPlan, Stage, StagedSchedule
from coppice.config.policy import GenerationConfig, PolicyConfig, TokenizerConfig
from coppice.config.recipe import Recipe, load_recipe
from coppice.config.schema import CheckpointingConfig, ClusterConfig, Config
from coppice.config.supervised import DpoConfig

__all__ = [
    "AdvantageConfig",
    "CheckpointingConfig",
    "ClusterConfig",
    "Config",
    "DataConfig",
    "DataEntry",
    "DpoConfig",
    "EnvConfig",
    "EvalConfig",
    "GenerationConfig",
    "GrpoConfig",
    "LoggerConfig",
    "LoraConfig",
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
