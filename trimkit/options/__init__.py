"""The recipe's sections, as strict models. Their only third-party import is pydantic."""
