"""Times the operators beside their peers. Run `python -m benchmarks --help`."""
