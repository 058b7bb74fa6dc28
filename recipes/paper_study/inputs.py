"""The tokenized text of a study, and the directories that cache its results."""

import hashlib
import json
from argparse import Namespace
from pathlib import Path

from bmoe_conversion.checkpoint.writer import check_output_directory
from bmoe_conversion.training.corpus import Example, read_corpus, tokenize_corpus, train_tokenizer
from bmoe_conversion.training.settings import DataSettings
from command_line import Config

_RUNS_DIRECTORY_NAME = "runs"


def make_cache_directory(output_directory: Path, *inputs: object) -> Path:
    """Create the directory for results that depend on `inputs`. Its name is their digest, so no result is stale."""
    digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
    directory = output_directory / _RUNS_DIRECTORY_NAME / digest[:12]
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def load_dataset(options: Namespace, config: Config, expert_fields: Config) -> tuple[dict[str, list[Example]], Path]:
    """Return the tokenized splits, and the cache directory for runs with this text, `config` and `expert_fields`.

    Raises:
        OSError: If `options.out` holds anything but a study.
    """
    if not (options.out / _RUNS_DIRECTORY_NAME).is_dir():
        check_output_directory(options.out)
    corpus = read_corpus(options.data, options.column, DataSettings(**config["data"]))
    tokenizer = train_tokenizer(corpus, config["model"]["vocab_size"])
    dataset = tokenize_corpus(corpus, tokenizer, config["data"]["length"])
    tables = [config["data"], config["model"], expert_fields, config["training"]]
    split_texts = [split.texts for split in corpus.splits.values()]
    return dataset, make_cache_directory(options.out, tables, split_texts)
