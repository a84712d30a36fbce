"""Rules that explain a crash or a hang when no specific rule does."""
