"""The probe that records every dispatcher op for a short window."""
