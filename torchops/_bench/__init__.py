"""The benchmark and the demo. A suite is a module whose `cases(config)` yields `case.Case`."""
