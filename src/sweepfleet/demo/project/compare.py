"""Sets the forecasts' real errors beside those of a harder baseline: a flight arrives as late as it left."""

import duckdb

ERRORS = """
select coalesce(dest, 'all'), avg(abs(predicted_delay - arr_delay)), avg(abs(forecast.dep_delay - arr_delay))
from 'forecasts/*.parquet' forecast
join (select make_date(year, month, day) as flown_on, * from 'data/flights.parquet')
using (dest, flown_on, carrier, flight, origin)
group by rollup (dest) order by dest nulls last
"""

print('Mean error in minutes, against "a flight arrives as late as it left":')
print(f"{'dest':6}{'model':>8}{'naive':>8}{'gain':>7}")
for dest, model, naive in duckdb.execute(ERRORS).fetchall():
    print(f"{dest:6}{model:8.2f}{naive:8.2f}{1 - model / naive:7.0%}")
