"""Attention, matrix products and the output head, on one device's share of a row."""
