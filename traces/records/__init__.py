"""The record types that a trace can hold: definitions, events and op-window events."""
