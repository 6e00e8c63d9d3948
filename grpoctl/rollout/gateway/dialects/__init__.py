"""The APIs that the gateway speaks. Each file reads one API's requests, and writes its replies and errors."""
