"""The entry point: runs a command, and reports any failure as one message and an exit status."""

import os
import signal
import sys
from collections.abc import Sequence

from .allocator import configure_allocator
from .arguments import build_parser
from .hub_timeouts import limit_hub_timeouts
from .startup import accelerate_imports, compile_kernels
lazy from . import commands

# A shell reports a process that a signal ended as 128 plus the signal's number.
_EXIT_SIGINT = 130
_EXIT_SIGPIPE = 141


def _format_error(error: Exception) -> str:
    """Return the message on one line. The exception's type is included unless the libraries raise it by design."""
    message = " ".join(str(error).split())
    if isinstance(error, ValueError | OSError | RuntimeError | MemoryError):
        return message
    return f"{type(error).__name__}: {message}"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`) and return its exit status."""
    options = build_parser().parse_args(argv)
    limit_hub_timeouts()
    if options.command in ("convert", "export"):
        configure_allocator()
    # SIGTERM raises KeyboardInterrupt, so that locks are released and partial files are removed.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with accelerate_imports():
            run_command = commands.run_command  # imports PyTorch, which must follow the allocator settings
        run_command(options)
        sys.stdout.flush()
        if options.command == "convert" and not options.dry_run:
            compile_kernels(quiet=options.quiet)
    except KeyboardInterrupt:
        print("\nbmoe: interrupted", file=sys.stderr)
        return _EXIT_SIGINT
    except BrokenPipeError:
        # Python flushes stdout at exit, which would raise the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_SIGPIPE
    except Exception as error:
        if os.environ.get("BMOE_TRACEBACK"):
            raise
        print(f"bmoe: error: {_format_error(error)}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0
