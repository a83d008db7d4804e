"""Scores an int8 TFLite file a sample at a time. Arguments: the file, and an .npz of its input and labels."""

import json
import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def score_file(path, rows, labels):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    input_details, output_details = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    scale, zero_point = input_details["quantization"]
    predictions = []
    for row in rows:
        quantized = np.clip(np.round(row / scale + zero_point), -128, 127).astype(np.int8)
        interpreter.set_tensor(input_details["index"], np.expand_dims(quantized, 0))
        interpreter.invoke()
        predictions.append(np.argmax(interpreter.get_tensor(output_details["index"])[0]))
    return float(np.mean(np.array(predictions) == labels))


if __name__ == "__main__":
    data = np.load(sys.argv[2])
    print(json.dumps([score_file(sys.argv[1], data["x"], data["y"])]))
