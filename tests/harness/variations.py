"""Changes to a faulty program that must not matter to its finding."""

import copy
import runpy

import torch
from torch import nn
from torch.optim import lr_scheduler

from harness import models


def subclassed():
    classes = {
        torch.optim: ("SGD", "Adam", "AdamW", "LBFGS"),
        lr_scheduler: [name for name in lr_scheduler.__all__ if name != "LRScheduler"],
        nn: ("Linear", "Dropout", "BatchNorm1d"),
    }
    for module, names in classes.items():
        for name in names:
            # Under a name in this module, so that it can be pickled.
            alias = f"Custom{len(globals())}"
            globals()[alias] = type(alias, (getattr(module, name),), {"__module__": __name__})
            setattr(module, name, globals()[alias])


def _edit_models(edit):
    def mlp(*args, build=models.mlp, **options):
        edit(model := build(*args, **options))
        return model

    models.mlp = mlp


def loaded_first():
    _edit_models(lambda model: model.load_state_dict(copy.deepcopy(model.state_dict())))


def _add_shifts(layer, inputs, output):
    return output + sum(layer.shifts) / len(layer.shifts)


def many_tensors():
    def pad(model):
        model.body.shifts = nn.ParameterList(torch.zeros(8) for _ in range(70))
        model.body.register_forward_hook(_add_shifts)

    _edit_models(pad)


def other_constants():
    torch.manual_seed(1234)
    models.sgd.__defaults__, models.adam.__defaults__ = (0.0371,), (0.00713,)


def from_step_500():
    model = nn.Linear(4, 1)
    models.fit(model, torch.optim.SGD(model.parameters(), lr=0.01), models.batches(500))


def in_a_helper(program):
    return program()


ALL = (subclassed, loaded_first, many_tensors, other_constants, from_step_500)


def run_varied(path, test, names):
    for name in names:
        globals()[name]()
    in_a_helper(runpy.run_path(path, run_name="program")[test].program)
