"""NeMo RL's command line for VLM GRPO: python examples/run_vlm_grpo.py [--config FILE] [key=value ...]"""

from pathlib import Path

from run_grpo import main

if __name__ == "__main__":
    main(recipe=str(Path(__file__).parent / "configs" / "vlm_grpo_3B.yaml"))
