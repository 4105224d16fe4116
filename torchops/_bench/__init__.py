"""The benchmark and the demo.

This package is the harness: `case` defines what a suite provides, `harness` checks and times it,
`results` stores the outcome, and `report`, `page` and `chart` present it. The cases are in
`suites`, and what those share is in `workloads`.
"""
