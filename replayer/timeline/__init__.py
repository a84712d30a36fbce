"""A process's calls, step by step, with whatever repeats folded. Private."""
