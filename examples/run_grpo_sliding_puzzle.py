"""run_grpo.py, with the sliding puzzle as its default recipe."""

from pathlib import Path

from run_grpo import main

if __name__ == "__main__":
    main(recipe=str(Path(__file__).parent / "configs" / "grpo_sliding_puzzle.yaml"))
