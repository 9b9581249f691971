"""The `TimeSeries` class, and the code that reads, cuts and extends one.

`sources` reads the user's arguments into a long table (`long_tables`), arranges the table on a
calendar (`grids`), and turns classes and functions of dates into columns (`coding`). `record` holds
the result, and `schedules` records the time of each row. `derived`, `members` and `future_rows`
make the other forms of the data that refits and forecasts need.
"""
