"""How other libraries are recognised in a trace."""

import pytest
from tracerec.replayer import frameworks
from tracerec.traces.records.definitions import Layout, Parameter, Site


def stack(*modules):
    return tuple(Site(0, "file.py", 1, "function", module, True, "") for module in modules)


@pytest.mark.parametrize(
    ("matches", "module", "lookalike"),
    [
        (frameworks.is_sharding, "torch.distributed.fsdp._fully_shard", "train_fsdp"),
        (frameworks.steps_scheduler_per_process, "accelerate.scheduler", "accelerate.optimizer"),
        (frameworks.is_metric, "torchmetrics.metric", "torchmetrics_extras"),
        (frameworks.is_deep_copy, "copy", "project.copy"),
        (frameworks.after_step_hook, "transformers.trainer", "transformers.trainer_utils"),
    ],
)
def test_a_library_is_recognised_by_whole_module_names(matches, module, lookalike):
    assert matches(stack("torch.nn", module, "__main__"))
    assert not matches(stack("torch.nn", lookalike, "__main__"))


@pytest.mark.parametrize(
    ("module_class", "attributes", "engine"),
    [
        ("deepspeed.runtime.engine.DeepSpeedEngine", (), "DeepSpeed"),
        ("torch.nn.Linear", ("ds_id",), "DeepSpeed"),
        ("megatron.core.GPTModel", ("main_grad",), "Megatron"),
        ("torch.nn.Linear", ("main_grad",), "an engine that uses main_grad"),
        ("torch.distributed.fsdp.fully_sharded_data_parallel.FSDP", (), "FSDP1"),
        ("torch.distributed.fsdp._fully_shard.FSDPLinear", (), None),
        ("deepspeed_port.Model", ("grad_sample",), None),
    ],
)
def test_an_engine_is_recognised_by_its_classes_or_its_attributes(module_class, attributes, engine):
    layout = Layout(1, 1, ("weight",), (0,), classes=(module_class,))
    parameter = Parameter(0, 0, (2,), "float32", "cpu", "Parameter", attributes)
    assert frameworks.gradient_engine([layout], [parameter]) == engine
