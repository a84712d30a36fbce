"""The probes, by the names that traces and `run --disable` use. Each is a module in `probes/`."""

PROBES = (
    "compilation",
    "modules",
    "optimizers",
    "backward",
    "clipping",
    "scalers",
    "schedulers",
    "loaders",
    "samplers",
    "indices",
    "workers",
    "checkpoints",
    "collectives",
    "memory",
    "lifetimes",
    "samples",
    "windows",
    "stalls",
)
