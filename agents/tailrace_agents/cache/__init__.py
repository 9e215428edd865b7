"""Reports to gateways what an engine's prefix cache holds, and how much the engine has yet to prefill."""
