"""The options of `bmoe generate` that shape a response, and those of `bmoe serve`."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress

_MAX_PORT = 65535


def make_number_parser[Number: (int, float)](
    number_type: type[Number], is_valid: Callable[[Number], bool], requirement: str
) -> Callable[[str], Number]:
    def parse_number(text: str) -> Number:
        with suppress(ValueError):
            number = number_type(text)
            if is_valid(number):
                return number
        raise argparse.ArgumentTypeError(f"must be {requirement}, got {text!r}")

    return parse_number


def add_response_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--top-p",
        type=make_number_parser(float, lambda top_p: 0 < top_p <= 1, "greater than 0 and at most 1"),
        metavar="P",
        help="sample from the most likely tokens whose probabilities add up to this",
    )
    parser.add_argument(
        "--top-k",
        type=make_number_parser(int, lambda top_k: top_k >= 0, "a non-negative integer"),
        metavar="N",
        help="sample from this many most likely tokens; 0 is all",
    )
    parser.add_argument(
        "--repetition-penalty",
        type=make_number_parser(float, lambda penalty: 0 < penalty < math.inf, "a finite, positive number"),
        metavar="FACTOR",
        help="make tokens that have occurred less likely; 1 is no penalty",
    )
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument("--adapter", metavar="DIR", help="a PEFT or orbit adapter for MODEL")
    parser.add_argument(
        "--cache-dtype",
        choices=("float32", "float16", "bfloat16", "int8"),
        help="the dtype of the KV cache (default: 16 bits)",
    )


def add_serve_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port",
        type=make_number_parser(int, lambda port: 1 <= port <= _MAX_PORT, f"an integer from 1 to {_MAX_PORT}"),
        default=8000,
        help="the port on 127.0.0.1 (default: 8000)",
    )
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--context",
        type=make_number_parser(int, lambda context: context > 0, "a positive integer"),
        metavar="N",
        help="the tokens that the KV cache holds for all requests together "
        "(default: the context of the model's --ram, or else 16384 if memory allows)",
    )
    group.add_argument("--ram", help="size the KV cache so that the server uses at most this memory, such as 8GB")
