"""The probe of `--capture`, which saves a step with its values when it goes wrong."""
