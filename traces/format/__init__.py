"""How a trace is stored: frames, the row codec, and the reader and writer of a stream."""
