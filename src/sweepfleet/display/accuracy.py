"""A fleet's accuracy, for people."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rich.text import Text

from sweepfleet.base.units import counted
from sweepfleet.display.words import console, harmless, number, table
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.results.night import less_or_more

if TYPE_CHECKING:
    from sweepfleet.orchestrator.accuracy.figures import Accuracy

_GROUPS_SHOWN = 200
# With fewer run dates to resample, the interval is too narrow to go by.
_FEW_DATES = 8


def print_accuracy(found: "Accuracy") -> None:
    out, total, groups = console(), found.total, found.groups
    if found.by == "subset":
        groups = sorted(groups, key=_worst_first)
    figures = ["rows", "unscored", "mae", "rmse", "wape", "bias", "baseline mae", "skill"]
    figures += [harmless(f"under {name} ({level:.0%})") for name, level in found.quantiles.items()]
    rows = [(_group(found.by, each[found.by]), *_figures(each, found)) for each in groups[:_GROUPS_SHOWN]]
    shown = table((found.by, *figures), [*rows, (Text("total", "bold"), *_figures(total, found))], right=figures)
    out.print(shown)
    if len(groups) > _GROUPS_SHOWN:
        out.print(f"and {len(groups) - _GROUPS_SHOWN:,} more: --out or --json gives them all.")
    if not total["rows"]:
        none = "No forecast has its actual yet." if total["unscored"] else "No forecast is for its run_date or later."
        out.print(f"\n{none}")
    elif total["skill"] is not None:
        out.print(f"\n{found.fleet} has {less_or_more(total['skill'])} error than the baseline.")
    for each in found.against:
        out.print(_verdict(found.fleet, each), soft_wrap=True)


def _verdict(fleet: str, rival: Mapping[str, Any]) -> str:
    name, low, high = rival["fleet"], rival["low"], rival["high"]
    if not rival["rows"]:
        return (
            f"{fleet} and {name} have no scored row in common. They must forecast the same rows on the same run dates."
        )
    errors = f"MAE {number(rival['own_mae'])} against {number(rival['mae'])}, on {counted(rival['rows'], 'row')}"
    if rival["skill"] is None:
        return f"{name} has no error, and so {fleet} has no skill against it: {errors}."
    line = f"{fleet} has {less_or_more(rival['skill'])} error than {name}: {errors}."
    if low is not None and high is not None:
        line += f" Its skill is between {_signed(low)} and {_signed(high)}, at 95%."
    if low is None or high is None or rival["run_dates"] < _FEW_DATES:
        return f"{line} It takes more than {counted(rival['run_dates'], 'run date')} to tell which is better."
    return f"{line} {f'{fleet} wins' if low > 0 else f'{name} wins' if high < 0 else 'Neither is clearly better'}."


def _figures(figures: Mapping[str, Any], found: "Accuracy") -> list[str | Text]:
    def share(name: str) -> str:
        return "" if figures[name] is None else f"{figures[name]:.1%}"

    counts = (f"{figures[name]:,}" for name in ("rows", "unscored"))
    mae, rmse, bias, baseline = (number(figures[name]) for name in ("mae", "rmse", "bias", "baseline_mae"))
    skill = Text(_signed(figures["skill"]), "yellow" if (figures["skill"] or 0) < 0 else "")
    return [*counts, mae, rmse, share("wape"), bias, baseline, skill, *map(share, found.quantiles)]


def _worst_first(figures: Mapping[str, Any]) -> tuple[bool, float]:
    return figures["skill"] is None, figures["skill"] or 0


def _group(by: str, value: Any) -> str:
    return label_of(value) if by == "subset" else "fallback" if value is None else harmless(str(value))


def _signed(skill: float | None) -> str:
    return "" if skill is None else f"{skill:+.1%}"
