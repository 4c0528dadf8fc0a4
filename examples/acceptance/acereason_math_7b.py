"""Trains the AceReason recipe, checks its metrics, exports it, and requires a score on AIME 2024.

Run it from the repository's root. Started again, it continues. It has not been run at full size.
"""

import argparse
import sys
from pathlib import Path

from coppice import cli

CONFIGS = Path(__file__).parents[1] / "configs"


def coppice(*arguments: object) -> None:
    try:
        cli.main([str(argument) for argument in arguments])
    except SystemExit as ended:
        if ended.code:
            raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("results/acereason-acceptance"))
    parser.add_argument("--train", nargs="*", default=[], metavar="KEY=VALUE", help="overrides for training")
    parser.add_argument("--eval", nargs="*", default=[], metavar="KEY=VALUE", help="overrides for scoring")
    options = parser.parse_args()
    steps, out = options.steps, options.out

    fixed = [
        f"grpo.max_num_steps={steps}",
        f"grpo.max_num_epochs={steps}",
        f"checkpointing.checkpoint_dir='{out}'",
    ]
    coppice("run", CONFIGS / "recipes/llm/grpo-acereason-math-7b-16K.yaml", *options.train, *fixed)
    if not (out / f"step_{steps}").exists():
        sys.exit("Training has not reached its last step. Run this again.")
    model = out / f"model_{steps}"
    if not model.exists():
        coppice("export", out / f"step_{steps}", model)
    coppice(
        "eval", CONFIGS / "evals/acereason_aime2024.yaml", *options.eval, f"generation.model_name='{model}'"
    )
    sys.exit(0)


if __name__ == "__main__":
    main()
