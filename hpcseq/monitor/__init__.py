"""Reads runs and changes nothing: their state, lookup by name, filters, curves and goodput."""
