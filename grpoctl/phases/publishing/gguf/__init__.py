"""`export --gguf`: one file for llama.cpp, made and measured by its own programs, and a Modelfile for Ollama."""
