"""NeMo RL's command line: python examples/run_distillation.py [--config FILE] [key=value ...]"""

from pathlib import Path

from run_grpo import main

if __name__ == "__main__":
    main(recipe=str(Path(__file__).parent / "configs" / "distillation_math.yaml"))
