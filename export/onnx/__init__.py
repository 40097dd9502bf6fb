"""The custom nodes, their fallback functions and the exporter. Internal to trtrnn."""
