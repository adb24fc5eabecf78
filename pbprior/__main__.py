"""The `pbprior` command. Bad input ends here, as a message with no traceback."""

import gc
import sys
import threading
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from pbprior import cli
from pbprior.base.errors import PBPriorError, one_message
from pbprior.cli.options import Parser, spell_out_signs

# Each of these commands is a function of its name, in that module of `cli`.
_WITHOUT_LIGHTNING = {
    "predict": "predict",
    "evaluate": "evaluate",
    "plan": "evaluate",
    "verify": "checks",
    "compare": "checks",
    "monitor": "monitor",
}


def main(args: Sequence[str] | None = None) -> int:
    args = list(sys.argv[1:] if args is None else args)
    spell_out_signs()
    if "" not in sys.path:  # So that --network finds a module in the current folder.
        sys.path.append("")
    thread_hook, threading.excepthook = threading.excepthook, _show_thread_error
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _run(args) or 0
    except PBPriorError as error:
        print(one_message(f"error: {error}"), file=sys.stderr)
        return 2
    except OSError as error:
        remedy = "Check the path, its permissions and the disk."
        print(one_message(f"error: {error}. {remedy}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        threading.excepthook = thread_hook


def _run(args: list[str]) -> int | None:
    """A command may return its exit status."""
    # Late, because Lightning takes seconds to import and some commands do without it.
    command = args[0] if args else ""
    if command not in cli.COMMANDS:
        cli.overview(args)
    elif command in _WITHOUT_LIGHTNING:
        handler = getattr(import_module(f"pbprior.cli.{_WITHOUT_LIGHTNING[command]}"), command)
        parser = Parser(prog=f"pbprior {command}", description=cli.COMMANDS[command])
        return handler(parser, args[1:])
    else:
        # Garbage collection over the libraries' objects costs seconds, at import and at exit.
        is_ours = "torch" not in sys.modules  # False if another program called `main`.
        if is_ours:
            gc.disable()
        from pbprior.cli.lightning import PBPriorCLI

        if is_ours:
            gc.freeze()
            gc.enable()
        PBPriorCLI(args).run_command()
    return None


def _show_thread_error(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard writes from a thread, and raises that thread's error again in ours."""
    if not isinstance(failure.exc_value, OSError):
        threading.__excepthook__(failure)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(one_message(f"warning: {message}"), file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
