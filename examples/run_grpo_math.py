"""The older name of run_grpo.py."""

from run_grpo import main

if __name__ == "__main__":
    main()
