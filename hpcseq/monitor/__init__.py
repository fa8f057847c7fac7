"""Reading runs: their state, lookup, filters, curves and goodput. It writes nothing."""
