"""Datasets whose rows have all been checked, and are read again and tokenised when they are needed."""

import hashlib
from abc import abstractmethod
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import xxhash

from coppice.config.data import Role
from coppice.data.cells import Skip
from coppice.data.files import BadRow, Row, Source
from coppice.data.layouts import Example
from coppice.data.parts import pictures_in
from coppice.data.reader import TOO_LONG, Reader
from coppice.data.transcripts import TranscriptReader
from coppice.errors import InputError, Problem, RunError
from coppice.types import Prompt, Transcript

Item = TypeVar("Item", Prompt, Transcript)

_KINDS_SHOWN = 8
_PLACE_KEYS = {"key", "role", "name", "data_path", "prompt_file", "system_prompt_file", "weight"}
_PLACE_KEYS |= {"image_dir", "download_dir"}
_READERS = 16  # threads that fetch and check pictures
_Read = tuple[int, Row | BadRow, Future[Example] | None]


@dataclass(frozen=True)
class Scan:
    """What one pass over a source found. Rows are positions in the source."""

    source: Source
    reader: Reader
    kept: np.ndarray
    questions: np.ndarray  # a hash for each kept row
    unanswered: np.ndarray
    dropped: dict[str, np.ndarray]
    remarks: dict[str, np.ndarray]  # on rows that were kept
    pictured: np.ndarray
    pictures: np.ndarray  # for each of those rows, a hash that is the same in every run


def scan(source: Source, reader: Reader, wanted: np.ndarray, columns: Mapping[str, str]) -> Scan:
    """Check the rows that the mask `wanted` picks. Every bad one is reported, grouped by what is wrong.

    `columns` are the options that name a column which a row may lack, but some row must have.
    """
    kept, questions, unanswered = array("q"), array("q"), array("q")
    dropped: dict[str, array[int]] = defaultdict(lambda: array("q"))
    remarks: dict[str, array[int]] = defaultdict(lambda: array("q"))
    bad: dict[str, array[int]] = defaultdict(lambda: array("q"))
    pictured, pictures = array("q"), array("Q")
    for index, row, ahead in _reads(source, reader, wanted):
        if columns and not isinstance(row, BadRow):
            present = {str(name).strip().lower() for name in row}
            columns = {option: name for option, name in columns.items() if name.lower() not in present}
        try:
            example = ahead.result() if ahead else reader.read(row, source, index)
            for remark in reader.check(example):
                remarks[remark].append(index)
        except Skip as reason:
            dropped[str(reason)].append(index)
        except BadRow as error:
            bad[str(error)].append(index)
        except UnicodeError:
            bad["holds text that is not valid Unicode. Correct it."].append(index)
        except (TypeError, ValueError, KeyError, AttributeError):
            bad["holds a value of an unusable type. Use text, numbers, lists and dicts."].append(index)
        except RecursionError:
            bad["nested too deeply. Flatten it."].append(index)
        else:
            kept.append(index)
            questions.append(_question_hash(example))
            if example.answer is None:
                unanswered.append(index)
            if reader.met_pictures and (digests := _digests(example)):
                pictured.append(index)
                pictures.append(xxhash.xxh3_64_intdigest(digests.encode()))
    if bad:
        lines = [f"{source.where(rows)}: {message}" for message, rows in list(bad.items())[:_KINDS_SHOWN]]
        if others := sorted(row for rows in list(bad.values())[_KINDS_SHOWN:] for row in rows):
            lines.append(f"{source.where(others)}: other faults, which are shown once these are corrected.")
        raise InputError(Problem(reader.entry.key, line) for line in lines)
    if columns and kept:
        message = "{} has no column {}. Correct or remove it."
        raise InputError(
            Problem(f"{reader.entry.key}.{x}", message.format(source.label, columns[x])) for x in columns
        )
    drops, noted = ({why: np.asarray(rows) for why, rows in table.items()} for table in (dropped, remarks))
    return Scan(
        source,
        reader,
        np.asarray(kept),
        np.asarray(questions),
        np.asarray(unanswered),
        drops,
        noted,
        np.asarray(pictured),
        np.asarray(pictures),
    )


def _reads(source: Source, reader: Reader, wanted: np.ndarray) -> Iterator[_Read]:
    """The wanted rows. From the first with a picture on, each is already being read."""
    rows = compress(enumerate(source), wanted.tobytes())
    for index, row in rows:
        yield index, row, None
        if reader.met_pictures:
            break
    pool, window = ThreadPoolExecutor(_READERS), deque[_Read]()
    try:
        for index, row in rows:
            window.append((index, row, pool.submit(reader.read, row, source, index)))
            if len(window) > 2 * _READERS:
                yield window.popleft()
        yield from window
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _digests(example: Example) -> str:
    return "".join(picture.digest for picture in pictures_in(example.messages))


def _question_hash(example: Example) -> int:
    if type(example.prompt) is str:
        return hash(example.prompt.strip())
    turns = (turn.get("content") or "" for turn in example.messages if turn["role"] != "system")
    return hash("\0".join(turns).strip() + _digests(example))


class RowSet(Sequence[Item]):
    """The usable rows of one dataset, among those of the mask `mine`, `repeat` times over."""

    def __init__(self, name: str, role: Role, found: Scan, mine: np.ndarray, repeat: int) -> None:
        self.name, self.role, self.repeat = name, role, repeat
        self.entry = found.reader.entry
        self.env_name = self.entry.env_name
        self._source, self._reader = found.source, found.reader
        self._rows, self.question_hashes = found.kept[mine[found.kept]], found.questions[mine[found.kept]]
        self._unanswered = found.unanswered[mine[found.unanswered]]
        self._pictured, self._pictures = (x[mine[found.pictured]] for x in (found.pictured, found.pictures))
        self._dropped, self._remarks = (
            {reason: own for reason, rows in table.items() if len(own := rows[mine[rows]])}
            for table in (found.dropped, found.remarks)
        )

    def __len__(self) -> int:
        return len(self._rows) * self.repeat

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        position = range(len(self))[index] % len(self._rows)
        row = int(self._rows[position])
        try:
            columns = self._source[row]
            example = self._reader.read(columns, self._source, row)
        except (BadRow, Skip, OSError):
            example = None
        if (
            example is None
            or isinstance(columns, BadRow)
            or _question_hash(example) != self.question_hashes[position]
        ):
            raise RunError(
                f"{self._source.where([row])} changed or vanished during the run. Restore the data."
            )
        try:
            item = self._item(row, example, columns)
        except (BadRow, Skip) as error:
            raise RunError(
                f"{self._source.where([row])}: {str(error).rstrip('.')}. Remove that row."
            ) from error
        if not 0 < len(item.tokens) < self._reader.limit:
            message = f"has {len(item.tokens):,} tokens, far from what its text suggested. Remove that row."
            raise RunError(f"{self._source.where([row])} {message}")
        return item

    def find(self, row: int) -> Item | None:
        """The item at that position in the source, if it is one of this set's."""
        index = int(np.searchsorted(self._rows, row))
        return self[index] if row in self._rows[index : index + 1] else None

    def sample(self, count: int, seed: int) -> list[Item]:
        """Cycling through one order uses every row of a repeated set before any comes again."""
        order = np.random.default_rng(seed).permutation(len(self._rows))
        return [self[index] for index in np.sort(np.resize(order, count))]

    @abstractmethod
    def _item(self, row: int, example: Example, columns: Row) -> Item: ...

    @cached_property
    def dropped(self) -> dict[str, list[int]]:
        """For each reason, the line numbers of the rows dropped, or their positions from 1."""
        return {
            why: [self._source.locate(row)[1] for row in rows.tolist()] for why, rows in self._dropped.items()
        }

    @property
    def has_answers(self) -> bool:
        return not len(self._unanswered)

    @property
    def unanswered(self) -> str:
        """Where the rows without a gold answer are, for a message."""
        return self._source.where(self._unanswered.tolist())

    @property
    def column_names(self) -> list[str]:
        """Those of the first row."""
        row = self._source[int(self._rows[0])]
        return [] if isinstance(row, BadRow) else list(map(str, row))

    @property
    def pictured(self) -> str:
        """Where the rows with pictures are, for a message. Empty if there are none."""
        return self._source.where(self._pictured.tolist())

    @property
    def drop_notes(self) -> list[str]:
        limit = f" ({self._reader.limit:,} tokens or more)"
        return [
            f"Dropped {rows_text(len(rows))}, {reason}{limit * (reason == TOO_LONG)}: "
            f"{self._source.where(rows.tolist())}.{self._expanded(rows) if reason == TOO_LONG else ''}"
            for reason, rows in self._dropped.items()
        ]

    def _expanded(self, rows: np.ndarray) -> str:
        """How long the first of these rows that has pictures is, which its text does not show."""
        for row in rows[:_KINDS_SHOWN].tolist() if self._reader.met_pictures else ():
            if _digests(example := self._reader.read(self._source[row], self._source, row)):
                return (
                    f" With its images, {self._source.where([row])} has {self._reader.count(example):,} "
                    "tokens. policy.tokenizer.processor_kwargs can make images take fewer."
                )
        return ""

    @property
    def remarks(self) -> list[str]:
        return [
            f"In {rows_text(len(rows))}, {remark}: {self._source.where(rows.tolist())}."
            for remark, rows in sorted(self._remarks.items())
        ]

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the content, the rows in use and the way they are read; not with a file's place."""
        reader = self._reader
        options = sorted(self.entry.model_dump(exclude=_PLACE_KEYS, exclude_none=True).items())
        settings = repr((options, reader.before, reader.after, reader.system)).encode()
        content = self._source.digest() + self._pictures.tobytes()
        return hashlib.sha256(content + self._rows.tobytes() + settings).hexdigest()[:16]


def rows_text(count: int, kind: str = "row") -> str:
    return f"{count:,} {kind}{'s' * (count != 1)}"


class PromptSet(RowSet[Prompt]):
    def _item(self, row: int, example: Example, columns: Row) -> Prompt:
        tokens, messages = self._reader.tokens(example), self._reader.messages(example)
        return Prompt(
            self.name,
            row,
            messages,
            tokens,
            example.answer,
            columns,
            self.env_name,
            self._reader.tools(example),
        )


class TranscriptSet(RowSet[Transcript]):
    _reader: TranscriptReader

    def _item(self, row: int, example: Example, columns: Row) -> Transcript:
        reader = self._reader
        return Transcript(self.role, self.name, row, reader.conversation(example), reader.sequences(example))
