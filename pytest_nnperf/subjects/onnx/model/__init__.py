"""Reading models from files and frameworks, and preparing their inputs."""
