"""The `sweepfleet` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import importlib.metadata
import logging
import os
import signal
import sys
from collections.abc import Callable

from cyclopts import App, CycloptsError, Parameter

from sweepfleet.base.errors import BAD_INPUT, INTERRUPTED, SweepfleetError
from sweepfleet.cli import accuracy, best, check, deploy, gc, plan, project, report, run, serving, status, trial
from sweepfleet.cli.common import Output

app = App(
    name="sweepfleet",
    help="Hundreds of per-dataset hyperparameter sweeps on one shared Ray cluster.",
    version=lambda: importlib.metadata.version("sweepfleet"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
_COMMANDS: dict[str, Callable[..., int | None]] = {
    "demo": project.demo,
    "init": project.init,
    "try": trial.try_,
    "plan": plan.plan,
    "check": check.check,
    "run": run.run,
    "predict": run.predict,
    "backtest": accuracy.backtest,
    "deploy": deploy.deploy,
    "status": status.status,
    "best": best.best,
    "accuracy": accuracy.accuracy,
    "promote": serving.promote,
    "rollback": serving.rollback,
    "report": report.report,
    "gc": gc.gc,
}
for _order, (_name, _command) in enumerate(_COMMANDS.items()):
    app.command(_command, name=_name, sort_key=_order)


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _show_only_our_warnings()
    with Output.opened(as_json="--json" in arguments) as output:
        try:
            command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
            return command(*bound.args, **bound.kwargs) or 0
        except (SweepfleetError, CycloptsError) as error:
            output.error(str(error))
            return BAD_INPUT
        except KeyboardInterrupt:
            output.error("Interrupted. Finished trials are kept, and the same command goes on from them.")
            return INTERRUPTED
        except BrokenPipeError:
            # Python would complain again as it flushes on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0


def _show_only_our_warnings() -> None:
    ours = logging.getLogger("sweepfleet")
    if not ours.handlers:
        ours.addHandler(_Warnings(logging.WARNING))
        ours.propagate = False
    for library in ("snowflake", "botocore", "urllib3"):
        logging.getLogger(library).setLevel(logging.CRITICAL)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since the live view replaces it.
        print(f"Warning: {record.getMessage()}", file=sys.stderr)
