"""The suites, one in each module. A suite's `cases(config)` yields its `Case` objects."""
