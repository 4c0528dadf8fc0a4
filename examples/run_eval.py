"""NeMo RL's command line for evaluation: python examples/run_eval.py [--config FILE] [key=value ...]"""

from run_grpo import main

if __name__ == "__main__":
    main("eval", "eval")
