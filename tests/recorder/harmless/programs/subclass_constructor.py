"""Every way to make an instance of a Tensor subclass, inside the first steps."""

import copy

import numpy
import torch


class Box(torch.Tensor):
    pass


class Tagged(torch.Tensor):
    def __new__(cls, data):
        return torch.Tensor.__new__(cls, data)


class Watching(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        print(function in (torch.Tensor.detach, torch.Tensor.data.__get__), function.__name__)
        return super().__torch_function__(function, types, args, kwargs)


model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    output = model(torch.ones(2))
    made = [Box([1.0, 2.0]), Box(output), Box(2, 3), Box(numpy.ones(2)), Tagged([1.0])]
    made += [output.as_subclass(Box), torch.Tensor._make_subclass(Box, output.data)]
    made += [torch.nn.Parameter(output), torch.autograd.Variable(output), copy.deepcopy(model.bias)]
    made += [output.as_subclass(Watching).detach(), output.as_subclass(Watching).data]
    with torch.inference_mode():
        made += [torch.nn.Parameter(model(torch.ones(2)), requires_grad=False), Box([1.0])]
    print([type(tensor).__name__ for tensor in made])
    (output - made[0]).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
