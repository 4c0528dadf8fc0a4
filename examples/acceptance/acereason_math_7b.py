"""Trains the AceReason recipe, checks its metrics, exports it, and requires a score on AIME 2024.

Run it from the repository's root. Started again, it continues. It has not been run at full size.
"""

import argparse
import shutil
import sys
from pathlib import Path

from coppice import cli

CONFIGS = Path(__file__).parents[1] / "configs"


def coppice(*arguments: object) -> object:
    """The command's exit status."""
    try:
        cli.main([str(argument) for argument in arguments])
    except SystemExit as ended:
        return ended.code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("results/acereason-acceptance"))
    parser.add_argument("--train", nargs="*", default=[], metavar="KEY=VALUE", help="overrides for training")
    parser.add_argument("--eval", nargs="*", default=[], metavar="KEY=VALUE", help="overrides for scoring")
    options = parser.parse_args()
    steps, out = options.steps, options.out

    recipe = CONFIGS / "recipes/llm/grpo-acereason-math-7b-16K.yaml"
    last, model = out / f"step_{steps}", out / "model"
    length = [f"grpo.max_num_steps={steps}", f"grpo.max_num_epochs={steps}"]
    folders = [f"checkpointing.checkpoint_dir='{out}'", f"logger.log_dir='{out}'"]
    trained = coppice("run", recipe, *options.train, *length, *folders)  # it checks the metrics at its end
    if trained == 2 or not last.exists():
        sys.exit(trained or "Training has not reached its last step. Run this again.")
    shutil.rmtree(model, ignore_errors=True)
    scoring = [CONFIGS / "evals/acereason_aime2024.yaml", *options.eval, f"generation.model_name='{model}'"]
    sys.exit(coppice("export", last, model) or trained or coppice("eval", *scoring))


if __name__ == "__main__":
    main()
