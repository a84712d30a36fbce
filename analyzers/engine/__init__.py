"""Runs rules over a replay, and merges what they report into findings.

The rules import the engine, and the engine imports no rule: `analysis.py` passes them in.

| Module | Job |
|---|---|
| `rule` | The base classes of rules, and the raw findings that rules report |
| `discovery` | Finds the rules in a package, checks their declarations and orders them |
| `facts`, `coverage` | What a rule can need, and how much of it one process's trace shows |
| `runner` | Runs the rules over one process |
| `processes` | Does that for every process of a run, serially or on an executor |
| `merge`, `subjects` | Merge the raw findings of all processes into those of the report |
| `outcomes` | Decides whether each rule was found, explained, passed or not checked |
| `findings` | The types of the report |
| `endings`, `messages` | Queries and phrases that several rules share |
"""
