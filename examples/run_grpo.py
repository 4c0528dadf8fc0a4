"""NeMo RL's command line for GRPO: python examples/run_grpo.py [--config FILE] [key=value ...]"""

import argparse
import sys
from pathlib import Path

from coppice import cli

DEFAULT = str(Path(__file__).parent / "configs" / "grpo_math_1B.yaml")


def main(command: str = "run", recipe: str = DEFAULT) -> None:
    parser = argparse.ArgumentParser(description=f"The same as: coppice {command} CONFIG [key=value ...]")
    parser.add_argument("--config", default=recipe)
    options, overrides = parser.parse_known_args()
    sys.exit(cli.main([command, options.config, *overrides]))


if __name__ == "__main__":
    main()
