"""Writers of tiny flow datasets. Each pixel holds its frame's number, to identify the pairing."""

import cv2
import numpy as np

from flowunc.data.formats import write_flow

SHAPE = 4, 6


def write_frame(path, value, shape=SHAPE, dtype=np.uint8):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), np.full((*shape, 3), value, dtype))


def write_constant_flow(path, value, valid=None):
    write_flow(path, np.full((*SHAPE, 2), value), valid)


def summarize_pairs(dataset):
    return {
        item["name"]: tuple(item[key][-1, -1, 0] for key in ("image1", "image2", "flow"))
        for item in dataset
    }


def write_chairs(root):
    for number in (1, 2, 3):
        write_frame(root / f"release/data/{number:05}_img1.ppm", number)
        write_frame(root / f"release/data/{number:05}_img2.ppm", 10 + number)
        write_constant_flow(root / f"release/data/{number:05}_flow.flo", -number)
    (root / "FlyingChairs_train_val.txt").write_bytes(b"1\r\n2\r\n1\r\n")
    return {f"{number:05}": (number, 10 + number, -number) for number in (1, 2, 3)}


def write_things(root):
    expected = {}
    for sequence in ("TRAIN/A/0007", "TEST/B/0006"):
        for number in (6, 7):
            write_frame(root / f"frames_cleanpass/{sequence}/left/{number:04}.png", number)
            directory = root / "optical_flow" / sequence
            write_constant_flow(
                directory / f"into_future/left/OpticalFlowIntoFuture_{number:04}_L.pfm", number
            )
            write_constant_flow(
                directory / f"into_past/left/OpticalFlowIntoPast_{number:04}_L.pfm", -number
            )
        expected[f"clean/{sequence}/into_future/0006"] = 6, 7, 6
        expected[f"clean/{sequence}/into_past/0007"] = 7, 6, -7
    return expected


def write_things_subset(root):
    for number in (9, 10, 11):
        write_frame(root / f"val/image_clean/left/{number:07}.png", number)
    write_constant_flow(root / "val/flow/left/into_future/0000009.flo", 9)
    write_constant_flow(root / "val/flow/left/into_past/0000010.flo", -10)
    return {"val/into_future/0000009": (9, 10, 9), "val/into_past/0000010": (10, 9, -10)}


def write_sintel(root):
    for number in (9, 10, 35, 36):
        write_frame(root / f"training/final/cave/frame_{number:04}.png", 100 + number)
        write_frame(root / f"test/final/wall/frame_{number:04}.png", 0)
    for number in (9, 10):
        write_frame(root / f"training/clean/cave/frame_{number:04}.png", number)
    write_constant_flow(root / "training/flow/cave/frame_0009.flo", 9)
    write_constant_flow(root / "training/flow/cave/frame_0035.flo", 35)
    write_frame(root / "training/occlusions/cave/frame_0009.png", 255 * np.eye(*SHAPE)[..., None])
    return {
        "clean/cave/frame_0009": (9, 10, 9),
        "final/cave/frame_0009": (109, 110, 9),
        "final/cave/frame_0035": (135, 136, 35),
    }


def write_kitti2012(root):
    write_kitti2015(root, "image_0", 50)
    write_kitti2015(root, "image_2", 70)
    return write_kitti2015(root, "colored_0", 30)


def write_kitti2015(root, frames="image_2", first=10):
    for part in ("training", "testing"):
        write_frame(root / f"{part}/{frames}/000007_10.png", first)
        write_frame(root / f"{part}/{frames}/000007_11.png", first + 1)
    rows = np.indices(SHAPE)[0]
    write_constant_flow(root / "training/flow_occ/000007_10.png", 7, rows >= 1)
    write_constant_flow(root / "training/flow_noc/000007_10.png", 7, rows >= 2)
    return {"000007_10": (first, first + 1, 7)}


def write_middlebury(root):
    for name in ("Venus", "Beanbags"):
        for number in (10, 11):
            write_frame(root / f"other-data/{name}/frame{number}.png", number)
    write_constant_flow(root / "other-gt-flow/Venus/flow10.flo", 3)
    return {"Venus": (10, 11, 3)}


def write_hd1k(root):
    for sequence, number in ((0, 10), (0, 11), (1, 12), (1, 13)):
        write_frame(
            root / f"hd1k_input/image_2/{sequence:06}_{number:04}.png",
            300 + number,
            dtype=np.uint16,
        )
        write_constant_flow(root / f"hd1k_flow_gt/flow_occ/{sequence:06}_{number:04}.png", number)
    return {"000000_0010": (310, 311, 10), "000001_0012": (312, 313, 12)}


def write_spring(root):
    for number in (1, 2):
        write_frame(root / f"train/0001/frame_left/frame_left_{number:04}.png", number)
        write_frame(root / f"train/0001/frame_right/frame_right_{number:04}.png", 20 + number)
        write_frame(root / f"test/0003/frame_left/frame_left_{number:04}.png", number)
    subpixel_flow = np.tile([[5, 6], [7, 8]], SHAPE)[..., None] * [1, 1]
    write_flow(root / "train/0001/flow_FW_left/flow_FW_left_0001.flo5", subpixel_flow)
    write_flow(root / "train/0001/flow_BW_right/flow_BW_right_0002.flo5", -subpixel_flow)
    return {
        "0001/flow_FW_left/flow_FW_left_0001": (1, 2, 5),
        "0001/flow_BW_right/flow_BW_right_0002": (22, 21, -5),
    }


def write_tartanair(root):
    for value, trajectory in enumerate(("office/Easy/P000", "ocean/Hard/P003")):
        for number in (9, 10):
            write_frame(root / f"{trajectory}/image_left/{number:06}_left.png", number)
        write_constant_flow(root / f"{trajectory}/flow/000009_000010_flow.npy", value)
        np.save(root / f"{trajectory}/flow/000009_000010_mask.npy", np.zeros(SHAPE, np.uint8))
    return {"ocean/Hard/P003/000009": (9, 10, 1), "office/Easy/P000/000009": (9, 10, 0)}


def write_pairs(root):
    write_frame(root / "image1/car 10.PNG", 1)
    write_frame(root / "image2/car 10.bmp", 2)
    write_constant_flow(root / "flow/car 10.npz", 3)
    write_frame(root / "car 2_img1.png", 4)
    write_frame(root / "car 2_image2.png", 5)
    write_constant_flow(root / "car 2_flow.png", 6)
    for unrelated in ("image1/._car 10.PNG", "flow/Thumbs.db", "notes.txt"):
        (root / unrelated).write_text("unrelated")
    return {"car 2": (4, 5, 6), "car 10": (1, 2, 3)}


WRITERS = {
    "chairs": write_chairs,
    "things": write_things,
    "things_subset": write_things_subset,
    "sintel": write_sintel,
    "kitti2012": write_kitti2012,
    "kitti2015": write_kitti2015,
    "middlebury": write_middlebury,
    "hd1k": write_hd1k,
    "spring": write_spring,
    "tartanair": write_tartanair,
    "pairs": write_pairs,
}
