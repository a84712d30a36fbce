"""Folds a trace's events into the state of training at every moment. Private."""
