"""NeMo RL's command line for GRPO: python examples/run_grpo.py [--config FILE] [key=value ...]"""

import argparse
import sys
from pathlib import Path

from coppice import cli


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default=str(Path(__file__).parent / "configs" / "grpo_math_1B.yaml"))
    options, overrides = parser.parse_known_args()
    sys.exit(cli.main(["run", options.config, *overrides]))


if __name__ == "__main__":
    main()
