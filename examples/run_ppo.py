"""NeMo RL's command line for PPO: python examples/run_ppo.py [--config FILE] [key=value ...]"""

from pathlib import Path

from run_grpo import main

if __name__ == "__main__":
    main(recipe=str(Path(__file__).parent / "configs" / "ppo_math_1B.yaml"))
