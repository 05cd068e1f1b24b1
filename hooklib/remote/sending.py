"""`send`: a directive for a run in another process or thread."""

from __future__ import annotations

import os
import time

from hooklib.core import checks
from hooklib.core.directives import TrainingDirective
from hooklib.remote.mailbox import Mailbox, check_is_allowed
from hooklib.run.history.journal import Decision, load_decision

_PAUSE = 0.02  # seconds between two looks for the answer
_GRACE = 10.0  # seconds after the timeout, for the answer to a command that the run has taken


def send(folder: str | os.PathLike[str], directive: TrainingDirective, *, timeout: float = 30.0) -> Decision:
    """Give a live run a directive, wait until it has taken it, and return the entry in its journal.

    It raises `ProcessLookupError` if no run is live there, and `ValueError` if the run cannot obey.

    Args:
        folder: That of the run's `Remote`.
        directive: `stop`, `save`, `scale_lr` or `set_lr`.
        timeout: After so many seconds the command is withdrawn, and `TimeoutError` is raised.

    >>> send("run", hl.scale_lr(0.5))
    Traceback (most recent call last):
    ProcessLookupError: No run is live in run. ...
    """
    if not isinstance(directive, TrainingDirective):
        raise TypeError(f"send takes a directive, such as stop() or scale_lr(0.5), not {directive!r}.")
    check_is_allowed(directive)
    deadline = time.monotonic() + checks.number("timeout", timeout, "[0, inf]")
    mailbox = Mailbox(checks.local_path("The folder of a Remote", folder))
    if not mailbox.is_live():
        raise ProcessLookupError(
            f"No run is live in {mailbox.folder}. It has ended, or has no Remote with that folder among its hooks."
        )
    name = mailbox.post(directive)
    try:
        return _wait(mailbox, name, deadline, timeout)
    finally:
        mailbox.withdraw(name)


def _wait(mailbox: Mailbox, name: str, deadline: float, timeout: float) -> Decision:
    while True:
        was_live = mailbox.is_live()
        if answer := mailbox.pop_answer(name):
            if "refusal" in answer:
                raise ValueError(f"The run refuses the command, and goes on unchanged. {answer['refusal']}")
            return load_decision(answer["decision"])
        if not was_live:
            outcome = "It did not take the command" if mailbox.withdraw(name) else "It may have taken the command"
            raise ProcessLookupError(f"The run in {mailbox.folder} has ended, or its folder is gone. {outcome}.")
        if time.monotonic() > deadline and mailbox.withdraw(name):
            raise TimeoutError(
                f"The run in {mailbox.folder} has made no update or row in {timeout:g} s, so the command is withdrawn. "
                "Send it again with a longer timeout."
            )
        if time.monotonic() > deadline + _GRACE:
            raise TimeoutError(f"The run in {mailbox.folder} has taken the command, but not answered. See its journal.")
        time.sleep(_PAUSE)
