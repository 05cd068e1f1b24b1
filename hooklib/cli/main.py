"""The command line: its arguments, and what each command does."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from hooklib import __version__
from hooklib.cli import showing, sources
from hooklib.comparing.compare import compare
from hooklib.core import directives
from hooklib.core.errors import require
from hooklib.remote.sending import send

_ABOUT = "Watch and steer a training run from the shell."
_EXAMPLES = """\
To be steered, a run needs hooklib.Remote("run") among its hooks.

examples:
  hooklib show run
  hooklib lr run --scale 0.5
  hooklib save run --tag before-cooldown    (or: touch run/save)
  hooklib stop run                          (or: touch run/stop)
  hooklib compare runs/* --plot runs.png
"""
_SOURCE = "a Remote's folder, a checkpoint or a folder of them, a history or a log; it may be a URL"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(str(message))
            text = options.command(options)
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        _say(str(error) or repr(error))
        return 1
    return 0


def _say(message: str) -> None:
    print(showing.wrapped(f"hooklib: {message}"), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "hooklib", description=_ABOUT, epilog=_EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], str], about: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about, description=f"{about.capitalize()}.")
        added.set_defaults(command=command)
        return added

    def add_steering(name: str, command: Callable[[argparse.Namespace], str], about: str) -> argparse.ArgumentParser:
        added = add(name, command, about)
        added.add_argument("folder", help="that of the run's Remote")
        about_waiting = "withdraw the command if the run has not taken it by then (default: 30)"
        added.add_argument("--timeout", type=float, default=30.0, metavar="SECONDS", help=about_waiting)
        return added

    show = add("show", _show, "print a run's state, values, journal and checkpoints")
    show.add_argument("source", help=_SOURCE)
    show.add_argument("--json", action="store_true", help="print it for scripts")
    show.add_argument("--plot", metavar="FILE", help="also draw the run, as in run.png")

    several = add("compare", _compare, "print the best and last value of several runs")
    several.add_argument("sources", nargs="+", metavar="source", help=_SOURCE)
    several.add_argument("--metric", help="by default, the validation loss")
    several.add_argument("--mode", choices=["min", "max"], help="for a metric whose name does not say which is better")
    several.add_argument("--plot", metavar="FILE", help="also draw their curves, as in runs.png")

    lr = add_steering("lr", _lr, "change a live run's learning rate")
    change = lr.add_mutually_exclusive_group(required=True)
    change.add_argument("--scale", type=float, metavar="FACTOR", help="multiply it, on top of any schedule")
    change.add_argument("--set", type=float, metavar="RATE", help="set the base, from which any schedule goes on")
    lr.add_argument("--group", default="all", metavar="NAME", help="the name or index of one parameter group")

    save = add_steering("save", _save, "have a live run write a checkpoint")
    save.add_argument("--tag", metavar="NAME", help="the start of the file's name")

    stop = add_steering("stop", _stop, "have a live run end in good order")
    stop.add_argument("--reason", default="asked for from the shell", metavar="TEXT", help="for the journal")
    return parser


def _show(options: argparse.Namespace) -> str:
    source = sources.read(options.source)
    _draw(source.history.plot, options.plot)
    return showing.as_json(source) if options.json else showing.as_text(options.source, source)


def _compare(options: argparse.Namespace) -> str:
    table = compare({name: sources.read(name).history for name in options.sources}, options.metric, mode=options.mode)
    _draw(table.plot, options.plot)
    return showing.comparison(table)


def _draw(plot: Callable[[], Any], file: str | None) -> None:
    if file:
        require("matplotlib", "matplotlib", "--plot").use("agg")
        plot().figure.savefig(file, dpi=150)


def _lr(options: argparse.Namespace) -> str:
    if options.set is None:
        return _send(directives.scale_lr(options.scale, group=options.group), options)
    return _send(directives.set_lr(options.set, group=options.group), options)


def _save(options: argparse.Namespace) -> str:
    return _send(directives.save(options.tag), options)


def _stop(options: argparse.Namespace) -> str:
    return _send(directives.stop(options.reason), options)


def _send(directive: directives.TrainingDirective, options: argparse.Namespace) -> str:
    return showing.wrapped(str(send(options.folder, directive, timeout=options.timeout)))
