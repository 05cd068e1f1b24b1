"""Calling ten hooks that do nothing, and importing the package."""

from __future__ import annotations

import subprocess
import sys
import time
import timeit

from ignite.engine import Engine, Events
from paired import ratios, show

import hooklib as hl

CALLS = 20_000


def main() -> None:
    engine, hooks = Engine(lambda *_: None), [lambda _: None for _ in range(10)]
    for hook in hooks:
        engine.add_event_handler(Events.ITERATION_COMPLETED, hook)
    registry = hl.HookRegistry([hook | hl.on(hl.BatchCompleted) for hook in hooks])
    names = {"engine": engine, "kind": Events.ITERATION_COMPLETED, "registry": registry}
    names["event"] = hl.BatchCompleted(hl.TrainingAccess(), hl.StepIdentity())
    calls = {"Ignite's fire_event": "engine.fire_event(kind)", "HookRegistry.execute": "registry.execute(event)"}
    timers = {name: timeit.Timer(call, globals=names) for name, call in calls.items()}
    rivals = {name: lambda timer=timer: timer.timeit(CALLS) for name, timer in timers.items()}
    show("Dispatch to ten hooks", ratios(rivals, 40), CALLS, "event")

    def import_seconds(module: str) -> None:
        script = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        elapsed[0] += float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)

    elapsed = [time.perf_counter()]
    imports = {f"import {module}": lambda module=module: import_seconds(module) for module in ("torch", "hooklib")}
    show("Import, in a new process", ratios(imports, 7, clock=lambda: elapsed[0]), 1, "import")


if __name__ == "__main__":
    main()
