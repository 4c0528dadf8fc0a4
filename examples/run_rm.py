"""NeMo RL's command line for a reward model: python examples/run_rm.py [--config FILE] [key=value ...]"""

from pathlib import Path

from run_grpo import main

if __name__ == "__main__":
    main(recipe=str(Path(__file__).parent / "configs" / "rm.yaml"))
