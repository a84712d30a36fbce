"""The rules: one to a file, in a folder for each family.

Every file here is imported, so a new rule need not be listed anywhere. To write one, start from
the docstring of `Rule` in `engine/rule.py`. Files that begin with an underscore hold code that
the rules of a family share.
"""

from ..engine.discovery import discover, in_checking_order
from ..engine.rule import RunRule

ALL = discover(__name__)
RUN_RULES = in_checking_order([rule for rule in ALL if issubclass(rule, RunRule)])
