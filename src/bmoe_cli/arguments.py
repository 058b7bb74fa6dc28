"""The options and help texts of all commands."""

import argparse
import math
from collections.abc import Sequence
from importlib.metadata import version
from typing import Protocol

from .inference_options import add_response_options, add_serve_options, make_number_parser

_DATA_FORMATS = (
    "a text, JSON, JSON Lines, CSV, TSV or Parquet file, a directory or a zip or tar archive of those, "
    "or a Hub dataset as OWNER/NAME[:CONFIG[:SPLIT]]"
)
_MODEL_HELP = "a Hub repository ID or a directory"
_OUT_HELP = "the output directory, which must be new or empty"


class _CommandFactory(Protocol):
    def __call__(self, name: str, summary: str, examples: Sequence[str]) -> argparse.ArgumentParser:
        """Add a command and return its parser. `examples` are command lines without `bmoe` and `name`."""


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


_parse_temperature = make_number_parser(
    float, lambda temperature: 0 <= temperature < math.inf, "a finite, non-negative number"
)


def _add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_quiet_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quiet", action="store_true", help="disable progress output")


def _add_column_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        dest="columns",
        action="append",
        default=[],
        metavar="NAME",
        help="the column of --data to read; repeat the option to concatenate several",
    )


def _add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda or cuda:N (default: auto, which is CUDA where the model fits)"
    )


def _add_trust_remote_code_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-remote-code", action="store_true", help="allow the tokenizer's custom code to run")


def _add_compression_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "compression target", "Pass at most one. The default is 3.25 bits per expert weight."
    )
    group.add_argument("--size", help="the maximum size of the weights, in files and in memory, such as 400MB")
    group.add_argument("--bits", type=float, help="the maximum bits per expert weight, including scales and angles")
    group.add_argument("--ram", help="the maximum memory usage during inference, such as 8GB")
    group.add_argument(
        "--context",
        type=_parse_positive_int,
        metavar="N",
        help="the context length that --ram includes (default: 2048)",
    )
    group.add_argument(
        "--substrates", type=_parse_positive_int, metavar="N", help="substrates per layer; the paper uses 1"
    )
    group.add_argument(
        "--planes",
        type=int,
        choices=range(1, 6),
        help="ternary planes per substrate, at one bit per weight each unless --substrates or --experts shares them",
    )


def _add_convert_command(add_command: _CommandFactory) -> None:
    """The destinations of the options are the keywords of `bmoe_conversion.convert`."""
    parser = add_command(
        "convert",
        "convert a mixture-of-experts checkpoint",
        examples=[
            "ibm-granite/granite-3.1-1b-a400m-instruct granite-bmoe",
            "ibm-granite/granite-3.1-1b-a400m-instruct granite-small --size 410MB",
            "HuggingFaceTB/SmolLM2-135M smol-orbits --experts 8",
            "./my-mixtral out --ram 16GB --effort 2h --data manuals.txt --data chats.jsonl",
        ],
    )
    parser.add_argument("source", metavar="SOURCE", help=_MODEL_HELP)
    parser.add_argument("out", metavar="OUT", help=_OUT_HELP)
    _add_compression_options(parser)
    parser.add_argument(
        "--experts", type=_parse_positive_int, metavar="N", help="upcycle each MLP of a dense source to N experts"
    )
    parser.add_argument(
        "--effort",
        help="the distillation length in tokens or time, such as 200k or 30min (default: 32768 with a budget, "
        "98304 with --substrates or --experts, else 16384)",
    )
    parser.add_argument(
        "--data",
        action="extend",
        nargs="+",
        default=[],
        help=f"calibration and distillation text: {_DATA_FORMATS} (default: sampled from the source)",
    )
    _add_column_option(parser)
    parser.add_argument(
        "--calibration-tokens",
        type=_parse_positive_int,
        metavar="N",
        help="the number of calibration tokens (default: 16384 or 32768)",
    )
    parser.add_argument(
        "--cache", metavar="DIR", help="cache the sampled text and the source's outputs, for conversions at other sizes"
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed for sampling and selecting text (default: 0)")
    parser.add_argument("--revision", help="a branch, tag or commit of a source on the Hub")
    parser.add_argument("--push-to-hub", metavar="OWNER/NAME", help="upload the result; a new repository is private")
    parser.add_argument("--public", action="store_true", help="make the repository of --push-to-hub public")
    parser.add_argument("--dry-run", action="store_true", help="only estimate the time, memory and disk space")
    _add_device_option(parser)
    _add_trust_remote_code_option(parser)
    _add_json_option(parser)
    _add_quiet_option(parser)


def _add_generate_command(add_command: _CommandFactory) -> None:
    parser = add_command(
        "generate",
        "generate a response to a prompt, or chat",
        examples=['granite-bmoe "Why is the sky blue?"', "granite-bmoe"],
    )
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument(
        "prompt",
        metavar="PROMPT",
        nargs="?",
        help="- is all of stdin; if omitted, each line of stdin is a chat message",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=_parse_positive_int,
        default=256,
        metavar="N",
        help="the maximum length of a response (default: 256)",
    )
    parser.add_argument(
        "--temperature",
        type=_parse_temperature,
        help="the sampling temperature; 0 is greedy (default: from the model's generation config)",
    )
    add_response_options(parser)
    parser.add_argument("--seed", type=int, help="the seed for reproducible sampling")
    parser.add_argument("--raw", action="store_true", help="continue the prompt without applying the chat template")
    _add_device_option(parser)
    parser.add_argument(
        "--cpu-experts", action="store_true", help="compute the experts on the CPU, and the other layers on the GPU"
    )
    _add_trust_remote_code_option(parser)


def _add_serve_command(add_command: _CommandFactory) -> None:
    parser = add_command(
        "serve", "serve an OpenAI-compatible API on this machine", examples=["granite-bmoe", "granite-bmoe --ram 4GB"]
    )
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    add_serve_options(parser)


def _add_eval_command(add_command: _CommandFactory) -> None:
    parser = add_command(
        "eval",
        "measure perplexity, and the KL divergence from another model",
        examples=[
            "granite-bmoe --data wiki.test.raw",
            "granite-bmoe --data code.txt --against ibm-granite/granite-3.1-1b-a400m-instruct",
        ],
    )
    parser.add_argument("model", metavar="MODEL", help=f"{_MODEL_HELP}, converted or not")
    parser.add_argument("--data", required=True, help=f"evaluation text: {_DATA_FORMATS}")
    _add_column_option(parser)
    parser.add_argument("--against", metavar="SOURCE", help="the reference model for KL divergence and top-1 agreement")
    parser.add_argument(
        "--windows", type=_parse_positive_int, default=16, metavar="N", help="the number of windows (default: 16)"
    )
    parser.add_argument(
        "--length", type=_parse_positive_int, default=512, metavar="N", help="tokens per window (default: 512)"
    )
    _add_device_option(parser)
    _add_trust_remote_code_option(parser)
    _add_json_option(parser)
    _add_quiet_option(parser)


def _add_inspect_command(add_command: _CommandFactory) -> None:
    parser = add_command(
        "inspect",
        "show a converted model's size by component",
        examples=["granite-bmoe", "granite-bmoe --report report.html --data notes.txt"],
    )
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument(
        "--report", metavar="FILE", help="also write an HTML report of rates, errors, planes and substrates"
    )
    parser.add_argument("--data", help=f"text for the report's expert load and similarity: {_DATA_FORMATS}")
    _add_column_option(parser)
    _add_trust_remote_code_option(parser)
    _add_json_option(parser)
    _add_quiet_option(parser)


def _add_training_options(parser: argparse.ArgumentParser, learning_rate: str, batch_size: int, length: int) -> None:
    """The destinations are keywords of `finetune` and `pretrain`. The arguments are defaults, for the help texts."""
    parser.add_argument("out", metavar="OUT", help=f"{_OUT_HELP}; the same command resumes an interrupted run")
    parser.add_argument("--data", action="extend", nargs="+", required=True, help=f"training text: {_DATA_FORMATS}")
    _add_column_option(parser)
    for option, description in (
        ("--steps", "the number of optimizer steps (default: one epoch)"),
        ("--batch-size", f"examples per step and device (default: {batch_size})"),
        ("--length", f"tokens per example (default: {length})"),
    ):
        parser.add_argument(option, type=_parse_positive_int, metavar="N", help=description)
    parser.add_argument(
        "--learning-rate", type=float, metavar="RATE", help=f"the peak learning rate (default: {learning_rate})"
    )
    parser.add_argument("--seed", type=int, help="the seed for the order of examples and any new weights")
    parser.add_argument("--config", metavar="FILE", help="a TOML file with further settings")
    _add_device_option(parser)
    _add_json_option(parser)
    _add_quiet_option(parser)


def _add_finetune_command(add_command: _CommandFactory) -> None:
    parser = add_command(
        "finetune",
        "fine-tune a converted model on text or conversations",
        examples=["granite-bmoe tuned --data chats.jsonl", "granite-bmoe tuned --data manuals.txt --steps 200"],
    )
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    _add_training_options(parser, learning_rate="3e-4 for lora, else 2e-4", batch_size=1, length=512)
    parser.add_argument(
        "--method",
        choices=("lora", "orbits", "scales"),
        help="lora (default) writes an adapter for MODEL; orbits and scales write a whole model",
    )
    _add_trust_remote_code_option(parser)


def _add_pretrain_command(add_command: _CommandFactory) -> None:
    parser = add_command(
        "pretrain",
        "train a tokenizer and a model from scratch",
        examples=["small --data articles.txt", "large --data articles --config large.toml"],
    )
    _add_training_options(parser, learning_rate="4e-3", batch_size=8, length=128)


def _add_pack_command(add_command: _CommandFactory) -> None:
    parser = add_command(
        "pack",
        "merge an adapter and pack a fine-tuned model",
        examples=[
            "trainer/checkpoint-500 tuned",
            "granite-bmoe tuned --adapter lora",
            "trainer/checkpoint-500 tuned --size 410MB --data chats.jsonl",
        ],
    )
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("out", metavar="OUT", help=_OUT_HELP)
    parser.add_argument("--adapter", metavar="DIR", help="a PEFT or orbit adapter for MODEL")
    parser.add_argument(
        "--angle-bits",
        type=int,
        choices=(8, 6, 4),
        help="quantize the angles to this many bits (default: a precision that preserves their updates)",
    )
    parser.add_argument(
        "--size",
        help="requantize to trellis codes of at most this size, such as 400MB; it takes as long as a conversion",
    )
    parser.add_argument("--effort", help="the distillation length with --size, such as 200k or 30min (default: 32768)")
    parser.add_argument(
        "--data",
        help="text for measuring the quantization error (default: short built-in texts), and for calibration with "
        "--size (default: sampled from the model)",
    )
    _add_device_option(parser)
    _add_trust_remote_code_option(parser)
    _add_json_option(parser)
    _add_quiet_option(parser)


def _add_convert_adapter_command(add_command: _CommandFactory) -> None:
    parser = add_command(
        "convert-adapter",
        "rewrite LoRA on the source's experts for a converted model",
        examples=["granite-bmoe lora --adapter source-lora"],
    )
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("out", metavar="OUT", help=_OUT_HELP)
    parser.add_argument("--adapter", metavar="DIR", required=True, help="a PEFT adapter that was trained on the source")
    parser.add_argument(
        "--source", help="the checkpoint that MODEL was converted from (default: the one that it names)"
    )
    _add_trust_remote_code_option(parser)
    _add_json_option(parser)
    _add_quiet_option(parser)


def _add_export_command(add_command: _CommandFactory) -> None:
    parser = add_command(
        "export", "write a dequantized checkpoint of the source's architecture", examples=["tuned tuned-dense"]
    )
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("out", metavar="OUT", help=_OUT_HELP)
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        default="bfloat16",
        help="the dtype of the exported weights (default: bfloat16)",
    )
    _add_trust_remote_code_option(parser)
    _add_json_option(parser)
    _add_quiet_option(parser)


def _add_bench_command(add_command: _CommandFactory) -> None:
    parser = add_command(
        "bench",
        "measure speed and memory, optionally against baselines",
        examples=[
            "granite-bmoe",
            "granite-bmoe --against ibm-granite/granite-3.1-1b-a400m-instruct --batch 8",
            "granite-bmoe --llama-bench build/bin/llama-bench --gguf Q4_0.gguf Q3_K_S.gguf",
        ],
    )
    parser.add_argument("model", metavar="MODEL", help=f"{_MODEL_HELP}, converted or not")
    parser.add_argument("--against", metavar="SOURCE", help="also time this model in Transformers")
    parser.add_argument("--gguf", action="extend", nargs="+", default=[], help="also time these files with llama.cpp")
    parser.add_argument(
        "--llama-bench",
        action="append",
        metavar="PROGRAM",
        help="the llama-bench of llama.cpp or ik_llama.cpp; repeat it for several (default: found on PATH)",
    )
    for option, default, description in (
        ("--prompt", 512, "tokens to prefill"),
        ("--new", 64, "tokens to decode"),
        ("--context", 1, "the context length at which decoding starts"),
        ("--batch", 1, "the batch size"),
        ("--rounds", 5, "measurements per model"),
    ):
        parser.add_argument(
            option, type=_parse_positive_int, default=default, metavar="N", help=f"{description} (default: {default})"
        )
    parser.add_argument(
        "--threads", type=_parse_positive_int, metavar="N", help="the thread count (default: PyTorch's)"
    )
    _add_device_option(parser)
    _add_json_option(parser)
    _add_quiet_option(parser)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `bmoe`. It stores the name of the selected command as `command`."""
    parser = argparse.ArgumentParser(prog="bmoe", description="Small, fast mixture-of-experts models for Transformers.")
    parser.add_argument("--version", action="version", version=f"bmoe-hf {version('bmoe-hf')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, examples: Sequence[str]) -> argparse.ArgumentParser:
        return subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog="examples:\n" + "\n".join(f"  bmoe {name} {example}" for example in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    _add_convert_command(add_command)
    _add_generate_command(add_command)
    _add_serve_command(add_command)
    _add_eval_command(add_command)
    _add_inspect_command(add_command)
    _add_finetune_command(add_command)
    _add_pretrain_command(add_command)
    _add_pack_command(add_command)
    _add_convert_adapter_command(add_command)
    _add_export_command(add_command)
    _add_bench_command(add_command)
    return parser
