"""The public, frozen view of the state at one step."""
