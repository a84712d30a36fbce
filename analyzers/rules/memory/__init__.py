"""Rules about memory that grows, spikes or runs out."""
