"""The implementation of the commands and public functions. No module imports a training framework."""
