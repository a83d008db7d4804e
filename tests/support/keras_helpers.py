"""Creates Keras models for tests. Importing this module does not import TensorFlow."""

from pathlib import Path

from trimkit.adapters.protocols.provider import ExampleData
from trimkit.options.model import ModelOptions

ZOO = Path(__file__).with_name("keras_zoo.py")
NO_DATA = ExampleData(None, None)


def create_model(data=NO_DATA, **options):
    from trimkit.adapters.keras import provider

    options = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
    return provider.create_model(ModelOptions(**options), data, seed=0)
