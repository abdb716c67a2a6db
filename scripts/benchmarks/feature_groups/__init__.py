"""The groups of the `features` section. Each takes the `Bench`, and yields a `Row` for each figure."""
