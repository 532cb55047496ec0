"""Deadlines in a seeded simulation: are forecasts on time, and do sweeps get the time that is left?"""

import argparse

import numpy as np

from tests.loop.deadline_simulation import Tally, play


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", type=int, default=20)
    parser.add_argument("--nights", type=int, default=50, help="For each fleet.")
    options, tally = parser.parse_args(), Tally()
    for seed in range(options.fleets):
        play(seed, options.nights, tally)
    print('Nights, where "fit" means that refits and forecasts alone take at most nine tenths of the time:')
    for name, count in {**tally.nights, "fit, with a forecast missing": len(tally.missed)}.items():
        print(f"  {count:5,}  {name}")
    if tally.missed:
        print(f"         By fleet and night, those are: {', '.join(tally.missed)}.")
    tenth, median = np.percentile(tally.shares, [10, 50])
    print(
        f"While sweeps waited, they got {tally.share:.1%} of the lane time that was left. "
        f"By night, the median is {median:.1%} and the lowest tenth is under {tenth:.1%}."
    )
    print(
        f"{len(tally.waits):,} sweeps were put off, for {np.median(tally.waits):.0f} nights at the median "
        f"and {max(tally.waits)} at most."
    )


if __name__ == "__main__":
    main()
