"""The `data` section of a recipe, which is the same for every algorithm."""

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, field_validator, model_serializer

from coppice.config.datasets import DATASETS, UNAVAILABLE, USER_CLASS, DatasetSpec
from coppice.config.puzzle import PUZZLE
from coppice.errors import Problem

Role = Literal["train", "validation"]

DATA_FILE = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|txt|parquet|arrow)(\.gz)?$", re.IGNORECASE)
_EVERY_DATASET = "dataset_name data_path file_format name repeat max_samples prompt_file processor env_name"
_PROCESSORS = (
    "default",
    "math_hf_data_processor",
    "math_data_processor",
    "multichoice_qa_processor",
    "helpsteer3_data_processor",
    "sft_processor",
    "vlm_hf_data_processor",
)
_UNAVAILABLE_KEYS = {
    **dict.fromkeys(("allowed_problem_types", "media_data_dir"), "audio and video datasets"),
    **dict.fromkeys(("video_maintain_aspect_ratio", "video_target_num_patches"), "video datasets"),
    **dict.fromkeys(("characters_per_sample", "data_files", "text_key"), "the arrow_text dataset"),
    **dict.fromkeys(("problem_key", "solution_key"), "evaluation recipes"),
}
_NO_EFFECT = ("num_workers", "add_generation_prompt")
_LOADER_KEYS = ("num_prompts_per_dataloader", "custom_dataloader")
_TRAIN_ONLY = ("dataset_name", "data_path", "split", "split_validation_size", "seed", "max_samples", "repeat")
_CLASS_PATH = re.compile(r".+\.py:\w+|[A-Za-z_]\w*([.:][A-Za-z_]\w*)+")
_FLAT = {
    "train_data_path": "train",
    "val_data_path": "validation",
    "train_split": "train",
    "val_split": "validation",
}


class EntryConfig(BaseModel):
    """One dataset as the recipe writes it. A key that is left out comes from `data.default`."""

    model_config = ConfigDict(extra="allow", frozen=True, coerce_numbers_to_str=True)

    dataset_name: str | None = Field(None, description="A built-in dataset, or the dotted path of a class.")
    data_path: str | None = Field(None, description="A file, a glob, a folder, a URL or a hub id.")
    file_format: Literal["jsonl", "json", "csv", "tsv", "parquet"] | None = Field(
        None, description="For a file whose name does not show it."
    )
    name: str | None = Field(None, min_length=1, description="What logs and dataloaders call this dataset.")
    subset: str | None = Field(None, description="The configuration of a hub dataset.")
    split: str | None = Field(None, description="The split of a hub dataset or a folder.")
    input_key: str | None = Field(None, description="The question's column; `input` by default.")
    output_key: str | None = Field(None, description="The gold answer's column; `output` by default.")
    image_key: str | None = Field(None, description="The images' column; `image` or `images` by default.")
    image_dir: str | None = Field(None, description="Where image paths start; by default, the file's folder.")
    download_dir: str | None = Field(None, description="refcoco, mmpr-tiny: where their images are kept.")
    split_validation_size: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="Rows held out for validation: a fraction, or a count."
    )
    seed: int | None = Field(
        None, ge=0, description="Seeds the held-out rows and `max_samples`; 42 by default."
    )
    repeat: int | None = Field(None, ge=1, le=10_000, description="How many times each row is used.")
    max_samples: int | None = Field(None, ge=1, description="Keep a seeded sample of this many rows.")
    weight: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="This dataset's share among multiple dataloaders."
    )
    prompt_file: str | None = Field(None, description="Text around the question, which `{}` stands for.")
    system_prompt_file: str | None = Field(None, description="The text of a system message.")
    processor: str | None = Field(None, description="How a row becomes a prompt, by NeMo RL's names.")
    env_name: str | None = Field(None, description="The `env` block that scores replies; `math` by default.")
    extract_answer: bool | None = Field(None, description="gsm8k: keep only what follows `####`.")
    verifiable_only: bool | None = Field(None, description="NuminaMath: drop proofs and missing answers.")
    require_valid: bool | None = Field(None, description="NuminaMath: drop rows that are marked invalid.")
    chat_key: str | None = Field(None, description="openai_format: the column of messages.")
    tool_key: str | None = Field(None, description="openai_format: the column of tools.")
    system_key: str | None = Field(None, description="openai_format: a column with the system message.")
    system_prompt: str | None = Field(None, description="openai_format: a system message for every row.")
    use_preserving_dataset: bool | None = Field(None, description="Ignored: values always arrive as written.")
    prompt_key: str | None = Field(None, description="In a pair, the prompt's column.")
    chosen_key: str | None = Field(None, description="In a pair, the better reply's column.")
    rejected_key: str | None = Field(None, description="In a pair, the worse reply's column.")

    @model_serializer(mode="wrap")
    def _as_written(self, dump: Any) -> dict[str, Any]:
        # A written null beats `data.default`, so a saved recipe must not gain any.
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


class DataEntry(EntryConfig):
    """One dataset with every default applied, and without the options that do not apply to it."""

    key: str  # where the recipe has it, such as data.train[1]
    role: Role
    dataset_name: str = "ResponseDataset"
    env_name: str = "math"
    seed: int = 42
    repeat: int = 1

    @property
    def spec(self) -> DatasetSpec:
        return DATASETS.get(self.dataset_name, USER_CLASS)

    @property
    def names_files(self) -> bool:
        return bool(self.file_format or DATA_FILE.search(self.data_path or ""))


class DataConfig(BaseModel):
    """The datasets of a run, and how steps draw on them."""

    model_config = ConfigDict(extra="allow", frozen=True)

    train: EntryConfig | list[EntryConfig] | None = Field(None, description="One dataset, or a list.")
    validation: EntryConfig | list[EntryConfig] | None = Field(None, description="One dataset, or a list.")
    default: EntryConfig | None = Field(None, description="Fills the keys that an entry leaves out.")
    val_data_paths: dict[str, str] | None = Field(
        None, description="Named files of preference pairs, in place of `validation`."
    )
    max_input_seq_length: int | None = Field(
        None, ge=1, description="Longer rows are dropped; so are prompts and chats of just this length."
    )
    shuffle: bool = Field(True, description="Draw training rows in a new seeded order each epoch.")
    use_multiple_dataloader: bool = Field(False, description="Give each training dataset its own loader.")
    num_prompts_per_dataloader: int | None = Field(None, ge=1, description="The batch size of each loader.")
    custom_dataloader: str | None = Field(None, description="A function that builds a step from the loaders.")
    num_workers: int | None = Field(None, ge=0, description="Ignored: rows are read when they are needed.")
    add_bos: bool | None = Field(None, description="Begin with BOS, if the template does not. Not in RL.")
    add_eos: bool | None = Field(
        None, description="False: where the template ends a reply with no stop token, add none. Not in RL."
    )
    add_generation_prompt: bool | None = Field(None, description="Ignored: a reply always follows it.")
    add_system_prompt: bool | None = Field(
        None, description="The sliding puzzle passes it to the chat template."
    )

    @field_validator("train", "validation", mode="wrap")
    @classmethod
    def _one_or_many(cls, value: Any, _: Any) -> Any:
        # Choosing the union's member here gives one error for a mistake, at the key that the user wrote.
        if isinstance(value, list):
            return _ENTRIES.validate_python(value)
        return None if value is None else EntryConfig.model_validate(value)

    @property
    def train_entries(self) -> list[DataEntry]:
        return [self._resolve(key, "train", own) for key, own in self._written("train")]

    @property
    def validation_entries(self) -> list[DataEntry]:
        return [self._resolve(key, "validation", own) for key, own in self._written("validation")]

    @property
    def env_names(self) -> list[str]:
        """The environments that the datasets need; with no training entry, that of rows from Python."""
        named = [self.default.env_name] if self.default and self.default.env_name else []
        return list(dict.fromkeys([entry.env_name for entry in self._graded] + named))

    @property
    def lacks_env_name(self) -> bool:
        return any("env_name" not in entry.model_fields_set for entry in self._graded)

    @property
    def _graded(self) -> list[DataEntry]:
        return (self.train_entries or [self.entry_for_rows("train")]) + self.validation_entries

    def entry_for_rows(self, role: Role) -> DataEntry:
        """The options of rows passed from Python: those of the role's single entry, else of training's."""
        own = self._written(role) or self._written("train")
        options = self._defaults() | (own[0][1] if len(own) == 1 else {})
        spec = DATASETS.get(options.get("dataset_name") or "")
        if spec is None or spec.hub_id or options["dataset_name"] == "arithmetic":
            options["dataset_name"] = None
        if not self._written(role):
            options |= {name: self._defaults().get(name) for name in ("name", "repeat", "max_samples")}
        return self._resolve(f"data.{role}", role, options | dict.fromkeys(("data_path", "subset", "split")))

    def _defaults(self) -> dict[str, Any]:
        return self.default.model_dump() if self.default else {}

    def _written(self, role: Role) -> list[tuple[str, dict[str, Any]]]:
        if role == "validation" and self.val_data_paths:
            pairs = {"dataset_name": "PreferenceDataset"}
            return [
                (f"data.val_data_paths.{name}", pairs | {"name": name, "data_path": path})
                for name, path in self.val_data_paths.items()
            ]
        section = getattr(self, role)
        if isinstance(section, list):
            return [(f"data.{role}[{index}]", entry.model_dump()) for index, entry in enumerate(section)]
        return [(f"data.{role}", section.model_dump())] if section else []

    def _resolve(self, key: str, role: Role, own: dict[str, Any]) -> DataEntry:
        place = {"key": key, "role": role}
        given = {name: value for name, value in (self._defaults() | own).items() if value is not None}
        whole = DataEntry.model_validate(given | place)
        kept = {name: value for name, value in given.items() if not self._why_not(whole, name)}
        defaults = dict(whole.spec.defaults)
        if role == "validation" or "split_validation_size" in self._defaults() | own:
            defaults.pop("split_validation_size", None)
        return DataEntry.model_validate(defaults | kept | place)

    def _why_not(self, entry: DataEntry, option: str) -> str | None:
        """Why `option` does not apply to `entry`, if it does not."""
        if option == "weight":
            used = entry.role == "train" and self.use_multiple_dataloader and not self.custom_dataloader
            return (
                None if used else "needs a training entry, use_multiple_dataloader and no custom_dataloader"
            )
        if option == "system_prompt_file":
            unread = entry.processor in ("sft_processor", "vlm_hf_data_processor")
            return f"does not apply with {entry.processor}" if unread else None
        if option == "split_validation_size" and entry.role == "validation":
            return "applies only to training entries"
        if option in ("split", "subset") and entry.names_files:
            return "does not apply to a file, which is read whole"
        takes = f"{_EVERY_DATASET} seed {entry.spec.takes}".split()
        return (
            None if option in takes or entry.spec is USER_CLASS else f"does not apply to {entry.dataset_name}"
        )


_ENTRIES = TypeAdapter(list[EntryConfig])


def check_data(data: DataConfig, inherited: set[str], supervised: bool) -> tuple[list[Problem], list[str]]:
    """The section's problems and ignored keys. `inherited` has the keys whose value came from a parent."""
    problems = list(_stray_keys(data))
    unread: tuple[str, ...] = _NO_EFFECT if data.use_multiple_dataloader else (*_NO_EFFECT, *_LOADER_KEYS)
    unread += () if supervised else ("add_bos", "add_eos")
    unread += () if PUZZLE in data.env_names else ("add_system_prompt",)
    ignored = [f"data.{key}" for key in unread if getattr(data, key) is not None]
    if data.val_data_paths and data.validation:
        ignored.append("data.validation")
    inherited = {re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", key) for key in inherited}
    defaults = {name: value for name, value in data._defaults().items() if value is not None}
    unused = set(defaults)
    for role in ("train", "validation"):
        for key, own in data._written(role) or [(f"data.{role}", {})] * (role == "train"):
            place = {name: f"data.default.{name}" for name in defaults} | {n: f"{key}.{n}" for n in own}
            given = {name: value for name, value in (defaults | own).items() if value is not None}
            entry = DataEntry.model_validate(given | {"key": key, "role": role})
            refusals = [Problem(place[name], why) for name in given if (why := _refusal(entry, name))]
            problems += refusals
            left_over = place.get("data_path") in inherited and place.get("dataset_name") not in inherited
            if left_over and entry.spec.hub_id and entry.data_path and "data_path" in own:
                message = (
                    f"was written for another dataset. Give it again if it is a copy of {entry.dataset_name}"
                )
                problems.append(Problem(place["data_path"], f"{message}, or set it to null."))
            for name in () if refusals else given:
                reason = data._why_not(entry, name)
                if supervised and name == "env_name":
                    reason = "is for reinforcement learning"
                if name not in own:
                    unused -= set() if reason else {name}
                elif reason or (name == "seed" and not _draws(data._resolve(key, role, own))):
                    from_parent = place[name] in inherited or ("[" in key and f"data.{role}" in inherited)
                    if reason and not from_parent and not _harmless(entry, name):
                        problems.append(Problem(place[name], f"{reason}. Remove it."))
                    else:
                        ignored.append(place[name])
    refused = {problem.key for problem in problems}
    ignored += [key for name in sorted(unused) if (key := f"data.default.{name}") not in refused]
    return list(dict.fromkeys(problems)), ignored


def _draws(entry: DataEntry) -> bool:
    return bool(entry.split_validation_size or entry.max_samples or entry.spec is USER_CLASS)


def _harmless(entry: DataEntry, option: str) -> bool:
    """Whether an option that does not apply only asks for what happens anyway."""
    value = getattr(entry, option)
    local_copy = option in ("split", "subset") and entry.names_files and entry.spec.hub_id is not None
    usual = {"split": "train", "split_validation_size": 0, "use_preserving_dataset": value}
    return local_copy or value == (usual | dict(entry.spec.defaults)).get(option)


def _refusal(entry: DataEntry, option: str) -> str | None:
    """Why `option` cannot be accepted, wherever it was written."""
    name, size = entry.dataset_name, entry.split_validation_size
    if option == "dataset_name" and name in UNAVAILABLE:
        return f"{name} {UNAVAILABLE[name]}, which is not available. Use a dataset of text or images."
    if (
        option == "dataset_name"
        and name not in DATASETS
        and (DATA_FILE.search(name) or not _CLASS_PATH.fullmatch(name))
    ):
        return f"there is no dataset {name}.{_nearest(name, DATASETS)} For a file or a hub id, use data_path."
    if option == "processor" and entry.processor not in _PROCESSORS:
        return f"{entry.processor} is not available. Use one of {', '.join(_PROCESSORS)}."
    if option == "split_validation_size" and size and size > 1 and size % 1:
        return "should be a fraction below 1, or a whole number of rows."
    if option in EntryConfig.model_fields or (entry.spec is USER_CLASS and name not in UNAVAILABLE):
        return None
    return _unknown(option, EntryConfig.model_fields)


def _stray_keys(data: DataConfig) -> Iterator[Problem]:
    extra = data.model_extra or {}
    flat = {key: value for key, value in extra.items() if key in _FLAT or key in EntryConfig.model_fields}
    for key in extra:
        if key not in flat:
            yield Problem(f"data.{key}", _unknown(key, DataConfig.model_fields))
    if not flat:
        return
    section = {
        key: value for key, value in data.model_dump(exclude_defaults=True).items() if key not in extra
    }
    for key, value in flat.items():
        target = _FLAT.get(key, "train" if key in _TRAIN_ONLY else "default")
        if key == "dataset_name" and flat.get("val_data_path"):
            target = "default"
        if value is not None or target == "default":
            block = section.get(target) if isinstance(section.get(target), dict) else {}
            section[target] = {**(block or {}), key.partition("_")[2] if key in _FLAT else key: value}
    rewritten = yaml.safe_dump({"data": section}, sort_keys=False, allow_unicode=True).rstrip()
    message = f"this is the old flat layout. Datasets now go under train and validation:\n{rewritten}"
    yield Problem(f"data.{next(iter(flat))}", message)


def _unknown(key: str, known: Iterable[str]) -> str:
    if key in _UNAVAILABLE_KEYS:
        return f"belongs to {_UNAVAILABLE_KEYS[key]}, which cannot be used here. Remove it."
    return f"unknown key.{_nearest(key, known)}"


def _nearest(word: str, known: Iterable[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    return "".join(
        f" Did you mean {by_lower[near]}?" for near in get_close_matches(word.lower(), by_lower, 1)
    )
