"""Reads the newest forecasts from their Parquet folder, and shows each destination's most delayed flight."""

from pathlib import Path

import duckdb

# The folder keeps the forecasts of every run_date, and of every value of the fleet's params.
NEWEST = """
select dest, carrier || flight, origin, dep_delay, predicted_delay, model_id
from 'forecasts/*.parquet'
qualify rank() over (partition by dest order by run_date desc, destinations desc) = 1
order by dest, predicted_delay
"""

flights = duckdb.execute(NEWEST).fetchall()
most_delayed = {flight[0]: flight for flight in flights}

print(f"The predicted delays of {len(flights):,} flights are in {Path('forecasts').absolute()}")
print("The longest for each destination, in minutes:")
print(f"{'dest':6}{'flight':8}{'from':6}{'left late':>9}{'will land late':>16}  model")
for dest, flight, origin, left, lands, model in most_delayed.values():
    print(f"{dest:6}{flight:8}{origin:6}{left:9}{lands:16.1f}  {model or 'the fallback'}")
