"""The COCO sample's images, and FastestDet's AP50 on them as a recipe's `metric`."""

import contextlib
import os
from pathlib import Path

import numpy as np
from PIL import Image

SPLIT_DIRECTORIES = {"validation": "train", "test": "val"}
MIN_SCORE, NMS_IOU, MAX_DETECTION_COUNT = 0.01, 0.45, 100


def list_images(split: str) -> list[Path]:
    return sorted(Path(os.environ["TRIMKIT_TEST_ASSETS"], "data/coco/images", split).glob("*.jpg"))


def load_images(split: str, size: tuple[int, int]) -> np.ndarray:
    """Return RGB pixels from 0 to 255, resized to `size`, which is a height and a width."""
    images = (
        Image.open(path).convert("RGB").resize(size[::-1], Image.BILINEAR) for path in list_images(split)
    )
    return np.stack(list(images)).astype(np.float32)


def read_annotations(image_path: Path) -> np.ndarray:
    """Return rows of class, center x, center y, width and height, the last four as fractions."""
    path = image_path.parents[2] / "labels" / image_path.parent.name / f"{image_path.stem}.txt"
    return np.array(path.read_text().split() if path.exists() else [], float).reshape(-1, 5)


def decode_fastestdet(output: np.ndarray) -> list[tuple[int, list[float], float]]:
    """Return the class, box (left, top, width, height) and score of each detection after suppression."""
    from pycocotools.mask import iou

    rows, columns = np.indices(output.shape[1:])
    scores = (output[0].clip(0) ** 0.6 * output[5:].max(axis=0).clip(0) ** 0.4).ravel()
    classes, (width, height) = output[5:].argmax(axis=0).ravel(), 1 / (1 + np.exp(-output[3:5]))
    left = (np.tanh(output[1]) + columns) / output.shape[2] - width / 2
    top = (np.tanh(output[2]) + rows) / output.shape[1] - height / 2
    boxes = np.stack([left, top, width, height], axis=-1).reshape(-1, 4).astype(float)
    overlaps = iou(boxes, boxes, np.zeros(len(boxes), np.uint8)) * (classes[:, None] == classes)
    kept: list[int] = []
    for index in np.argsort(-scores):
        if scores[index] > MIN_SCORE and not (overlaps[index, kept] > NMS_IOU).any():
            kept.append(index)
    return [(int(classes[i]), boxes[i].tolist(), float(scores[i])) for i in kept[:MAX_DETECTION_COUNT]]


def compute_fastestdet_ap50(predict, split: str) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    directory, annotations, detections = SPLIT_DIRECTORIES[split], [], []
    images = load_images(directory, (352, 352))[..., ::-1] / 255
    for image_id, (path, image) in enumerate(zip(list_images(directory), images, strict=True)):
        for label, x, y, width, height in read_annotations(path):
            box = {
                "bbox": [x - width / 2, y - height / 2, width, height],
                "area": width * height,
                "iscrowd": 0,
            }
            annotations.append(
                {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(label), **box}
            )
        (output,) = predict({"input.1": np.moveaxis(image, -1, 0)[None]}).values()
        detections += [
            {"image_id": image_id, "category_id": label, "bbox": box, "score": score}
            for label, box, score in decode_fastestdet(output[0])
        ]
    with contextlib.redirect_stdout(None):
        truth = COCO()
        truth.dataset = {
            "images": [{"id": index} for index in range(len(images))],
            "categories": [{"id": index} for index in range(80)],
            "annotations": annotations,
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[1])
