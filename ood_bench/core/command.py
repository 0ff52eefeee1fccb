"""What all commands share: the parser, and mistakes shown as one message."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import NoReturn

from jsonargparse import ArgumentParser

from ood_bench.core.errors import Interrupted, UserError
from ood_bench.core.process import tune_process

EXIT_FAILED = 1
EXIT_MISTAKE = 2
EXIT_RESUMABLE = 75  # EX_TEMPFAIL: the same command continues the work

Arguments = Sequence[str] | None


class Parser(ArgumentParser):
    def error(self, message: str, *_: object, **__: object) -> NoReturn:
        raise UserError(f"{message}\nSee `{self.prog} --help`.")


def command_parser(verb: str, description: str | None) -> Parser:
    return Parser(prog=f"python -m ood_bench.{verb}", description=description)


def explain(error: BaseException) -> tuple[str, int] | None:
    """The message and exit status for a fault that is not a bug, else None."""
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return f"{str(error) or 'Interrupted.'} The same command continues the work.", EXIT_RESUMABLE
    if isinstance(error, UserError):
        return f"Error: {error}", EXIT_MISTAKE
    if isinstance(error, OSError):
        return f"Error: {error}", EXIT_FAILED
    # torch reports these as plain RuntimeErrors.
    if isinstance(error, MemoryError) or any(
        phrase in str(error) for phrase in ("out of memory", "can't allocate memory")
    ):
        return "Error: out of memory. Use a smaller batch_size or network, or fewer seeds.", EXIT_FAILED
    if any(phrase in str(error) for phrase in ("closed by peer", "reset by peer", "remote process exited")):
        return "Error: another process of this run died. The same command resumes it.", EXIT_FAILED
    return None


def command(main: Callable[[Arguments], None]) -> Callable[..., None]:
    """Makes `main(arguments)` end with one message and a non-zero status when the fault is not a bug."""

    @wraps(main)
    def guarded(arguments: Arguments = None) -> None:
        tune_process()
        try:
            main(arguments)
        except (Exception, KeyboardInterrupt) as error:
            if (explanation := explain(error)) is None:
                raise
            message, status = explanation
            print(message, file=sys.stderr, flush=True)
            raise SystemExit(status) from None

    return guarded
