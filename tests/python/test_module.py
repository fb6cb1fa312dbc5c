"""The Python module against the command. tools/check-python builds the module and runs this."""

import csv
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import unittest
from pathlib import Path

import d2hu
import nibabel
import numpy as np
import SimpleITK as sitk
from PIL import Image

FIXTURES = Path(__file__).parents[1] / "cli"
TINY = {"model": "unet", "max_width": 32, "batch": 2, "device": "cpu"}


def command(arguments: str) -> str:
    return subprocess.run(
        [sys.executable, "-m", "d2hu", *arguments.split()], check=True, capture_output=True, text=True
    ).stdout


def read(path: str) -> np.ndarray:
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


class ModuleTest(unittest.TestCase):
    def setUp(self) -> None:
        folder = self.enterContext(tempfile.TemporaryDirectory())
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder)
        os.environ["D2HU_CACHE"] = f"{folder}/cache"
        for name in ("fixture", "stopped"):
            shutil.copytree(FIXTURES / name, name)

    def assert_same_mask(self, found: np.ndarray, expected: np.ndarray) -> None:
        np.testing.assert_array_equal(found, expected, strict=True)
        self.assertTrue(0 < np.count_nonzero(expected) < expected.size)

    def test_a_picture_in_any_form_gives_the_commands_mask(self) -> None:
        Image.open("fixture/image.png").resize((90, 70)).save("a.png")
        command("predict fixture a.png --out masks --probabilities --threshold 0.6 --spacing 0.5,2 --device cpu")
        model, picture = d2hu.load("fixture", threshold=0.6, device="cpu"), Image.open("a.png")
        for scan in ("a.png", Path("a.png"), np.array(picture), picture.convert("RGBA"), sitk.ReadImage("a.png")):
            self.assert_same_mask(model.predict(scan).mask, read("masks/a.png"))
        result = model.predict("a.png", spacing=(0.5, 2))
        np.testing.assert_allclose(result.probabilities[0], read("masks/probabilities/255/a.png") / 65535, atol=1e-7)
        (row,) = csv.DictReader(Path("masks/measurements.csv").read_text().splitlines())
        self.assertEqual(result.measurements[0]["area_mm2"], float(row["area_mm2"]))
        self.assertEqual(model.classes, {255: "255"})
        result.save("saved.png")
        self.assertEqual(Path("saved.png").read_bytes(), Path("masks/a.png").read_bytes())

    def test_a_volume_in_any_form_gives_the_commands_mask(self) -> None:
        scan = sitk.DICOMOrient(sitk.ReadImage("stopped/data/images/v0.nii.gz"), "SRA")
        sitk.WriteImage(scan, "v.nii.gz")
        command("predict stopped/run v.nii.gz --out masks --device cpu")
        model, expected = d2hu.load("stopped/run", device="cpu"), read("masks/v.nii.gz")
        self.assert_same_mask(model.predict("v.nii.gz").mask, expected)
        self.assert_same_mask(model.predict(scan).mask, expected)
        self.assert_same_mask(model.predict(nibabel.load("v.nii.gz")).mask, expected.T)
        array = sitk.GetArrayFromImage(scan)
        self.assert_same_mask(model.predict(array, spacing=scan.GetSpacing(), orientation="SRA").mask, expected)

    def test_scores_are_the_commands(self) -> None:
        found, truth = (f"stopped/data/masks/v{case}.nii.gz" for case in (0, 1))
        expected = json.loads(command(f"eval {found} {truth} --json"))
        self.assertEqual(d2hu.evaluate(found, truth), expected)
        self.assertEqual(d2hu.evaluate(nibabel.load(found), sitk.ReadImage(truth))["mean"], expected["mean"])
        arrays = d2hu.evaluate([read(found)] * 2, [read(truth)] * 2, spacing=sitk.ReadImage(truth).GetSpacing())
        self.assertEqual(arrays["case_count"], 2)
        self.assertAlmostEqual(arrays["mean"]["hd95"], expected["mean"]["hd95"], places=5)

    def test_errors_are_exceptions(self) -> None:
        model = d2hu.load("fixture", device="cpu")
        self.assertRaisesRegex(d2hu.Error, "absent", d2hu.load, "absent")
        self.assertRaisesRegex(d2hu.Error, "bit depth", model.predict, np.full((64, 64, 3), 40000, np.uint16))
        self.assertRaisesRegex(d2hu.Error, "NaN", model.predict, np.full((64, 64, 3), np.nan))
        self.assertRaisesRegex(ValueError, "between 0 and 1", d2hu.load, "fixture", threshold=2)
        self.assertRaisesRegex(ValueError, "--epochs", d2hu.train, "stopped/data", epoch=2)

    def test_ctrl_c_saves_and_raises_and_the_run_goes_on(self) -> None:
        trained = threading.Event()

        class Watch(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                if " loss " in record.getMessage():
                    trained.set()

        # This thread could send nothing if training held the GIL.
        def press() -> None:
            if trained.wait(120):
                os.kill(os.getpid(), signal.SIGINT)

        logging.getLogger("d2hu").addHandler(watch := Watch())
        self.addCleanup(logging.getLogger("d2hu").removeHandler, watch)
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        threading.Thread(target=press).start()
        self.assertRaises(KeyboardInterrupt, d2hu.train, "stopped/data", "run", epochs=10000, mirror=False, **TINY)
        epochs = len(Path("run/history.csv").read_text().splitlines()) + 1
        run = d2hu.train("run", resume=True, epochs=epochs, progress=False)
        assert run.test is not None
        self.assertEqual(run.test["case_count"], 1)
        self.assertEqual(d2hu.load(run).predict("stopped/data/images/v0.nii.gz").mask.ndim, 3)


if __name__ == "__main__":
    unittest.main()
