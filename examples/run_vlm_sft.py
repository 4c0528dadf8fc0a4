"""NeMo RL's command line for VLM SFT: python examples/run_vlm_sft.py [--config FILE] [key=value ...]"""

from pathlib import Path

from run_grpo import main

if __name__ == "__main__":
    main(recipe=str(Path(__file__).parent / "configs" / "sft_vlm_3B.yaml"))
