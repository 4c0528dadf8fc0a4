"""Functions for `data.custom_dataloader`. Each builds one step's batch from the datasets' loaders.

`next_batch` takes one batch from a loader, and restarts the loader when it has run out.
"""

import random

from coppice.data import BatchedDataDict, next_batch


def example_custom_dataloader(data_iterators, dataloaders, **records):
    """One batch from every loader."""
    batches = [next_batch(name, data_iterators, dataloaders) for name in dataloaders]
    return BatchedDataDict.from_batches(batches), data_iterators


def example_custom_dataloader_with_chosen_task(data_iterators, dataloaders, **records):
    """Fill the step from the datasets in the record `chosen_task` (by default all), each in turn."""
    names = records.get("chosen_task") or list(dataloaders)
    count = records["expected_num_prompts"] // dataloaders[names[0]].batch_size
    turns = range((records["step"] - 1) * count, records["step"] * count)
    batches = [next_batch(names[turn % len(names)], data_iterators, dataloaders) for turn in turns]
    return BatchedDataDict.from_batches(batches), data_iterators


def curriculum(data_iterators, dataloaders, rewards, expected_num_prompts, **records):
    """Favour the datasets that the model solves about half of the time, where groups carry most signal."""
    names = list(dataloaders)
    solved = [min(max(rewards.get(name, 0.5), 0), 1) for name in names]
    weights = [0.02 + rate * (1 - rate) for rate in solved]
    count = expected_num_prompts // dataloaders[names[0]].batch_size
    batches = [
        next_batch(name, data_iterators, dataloaders) for name in random.choices(names, weights, k=count)
    ]
    return BatchedDataDict.from_batches(batches), data_iterators
