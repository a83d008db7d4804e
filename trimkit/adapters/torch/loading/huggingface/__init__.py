"""Models from Hugging Face. These modules need the `text` extra, so they are imported on demand."""
