"""What the suites draw on: shared workloads, models, and the peers' versions of each job."""
