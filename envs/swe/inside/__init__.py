"""Programs that run in the sandbox. They travel as text, and may import only pytest and the standard library."""
