"""The settings of the sliding puzzle, which its dataset and its environment share."""

from coppice.config.section import Section, key

PUZZLE = "sliding_puzzle_game"
PUZZLE_DATASET = "coppice.data.puzzles:rows"
PUZZLE_ROWS = {"train": 4096, "validation": 256}


class BoardConfig(Section):
    size: int = key(5, "The longest side of a board. Each puzzle draws its own, from 2 up.", ge=2, le=10)
    shuffle_moves: int = key(10, "The most moves that scramble a board. Each draws its own.", ge=1, le=1000)


class PuzzleConfig(Section):
    game_config: BoardConfig = BoardConfig()
    max_moves: int = key(30, "The replies that an episode may use.", ge=1)
