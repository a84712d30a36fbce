"""Records a job: probes inside its processes, and a supervisor beside them. Not a public API."""
