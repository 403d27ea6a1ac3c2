"""The commands that examine a finished bundle: inspect, diff, bench and the regression gate."""
