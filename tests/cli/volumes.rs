use d2hu::data::{Class, Classes, Grid, Label, Mask, Scan};

use crate::sandbox::{Sandbox, TINY};

/// Writes NIfTI whose values are `value` of each voxel's indices.
fn write(sandbox: &Sandbox, name: &str, grid: &Grid, value: impl Fn([usize; 3]) -> u8) {
    let label = |value| Label::number(value).unwrap();
    let foreground =
        (1..=254).map(|value| Class { value: label(value), name: String::new(), colour: [0; 3] }).collect();
    let [width, height, _] = grid.shape;
    let classes =
        (0..grid.voxels()).map(|at| value([at % width, at / width % height, at / (width * height)])).collect();
    let mask = Mask { grid: grid.clone(), classes };
    mask.write(&sandbox.fresh(name), &Classes { background: label(0), foreground, paletted: false }).unwrap();
}

/// Coarsest along x, so that the slices are not those of the file.
pub fn grid() -> Grid {
    Grid::plain([6, 50, 40]).with_affine([[-4.0, 0.0, 0.0, 12.5], [0.0, 0.5, 0.0, -30.0], [0.0, 0.0, 0.75, 7.0]])
}

/// A noisy volume with a slanted tube, and its mask, in `data`.
pub fn write_case(sandbox: &Sandbox, case: usize, grid: &Grid) {
    let inside =
        |[x, y, z]: [usize; 3]| x > 0 && y.abs_diff(12 + 5 * case).pow(2) + z.abs_diff(14 + 2 * x).pow(2) < 100;
    let noise = |[x, y, z]: [usize; 3]| ((x * 31 + y * 73 + z * 151 + case).pow(2) % 41) as u8;
    write(sandbox, &format!("data/images/v{case}.nii.gz"), grid, |at| noise(at) + 150 * u8::from(inside(at)));
    write(sandbox, &format!("data/masks/v{case}.nii.gz"), grid, |at| 3 * u8::from(inside(at)));
}

#[test]
fn volumes_are_predicted_and_scored_on_their_own_grid() {
    let sandbox = Sandbox::new();
    (0..5).for_each(|case| write_case(&sandbox, case, &grid()));
    sandbox.run(&format!("train data --out run {TINY} --epochs 8 --rate 0.01"));
    sandbox.run("predict run data/images --out masks --probabilities --overlays --device cpu");
    for file in ["masks/v0.nii.gz", "masks/probabilities/3/v0.nii.gz"] {
        assert_eq!(Scan::read(&sandbox.path(file)).unwrap().grid, grid());
    }
    let (tested, all) =
        (sandbox.json("run/test.json"), sandbox.run_json("eval masks data/masks --json --probabilities"));
    assert!(all["unit"] == "mm" && all["mean"]["dice"].as_f64().unwrap() > 0.8, "{}", all["mean"]);
    assert!(all["cases"].as_array().unwrap().contains(&tested["cases"][0]));

    let stretched = grid().with_affine([[-4.0, 0.0, 0.0, 12.5], [0.0, 0.6, 0.0, -30.0], [0.0, 0.0, 0.75, 7.0]]);
    write_case(&sandbox, 0, &stretched);
    sandbox.refuses("train run --resume --epochs 9", 1, "spacing has changed");
}

#[test]
fn each_axis_has_its_own_spacing_however_the_prediction_is_stored() {
    let sandbox = Sandbox::new();
    write(&sandbox, "truth.nii.gz", &grid(), |at| u8::from(at == [1, 10, 10]));
    // The same space with x running the other way. The voxel is at [2, 16, 26] of the truth: 4, 3 and 12 mm away.
    let flipped = grid().with_affine([[4.0, 0.0, 0.0, -7.5], [0.0, 0.5, 0.0, -30.0], [0.0, 0.0, 0.75, 7.0]]);
    write(&sandbox, "found.nii.gz", &flipped, |at| u8::from(at == [3, 16, 26]));
    assert_eq!(sandbox.run_json("eval found.nii.gz truth.nii.gz --json")["mean"]["mssd"], 13.0);
}

#[test]
fn a_prediction_with_no_spacing_does_not_turn_pixels_into_millimetres() {
    let sandbox = Sandbox::new();
    image::GrayImage::from_fn(8, 8, |x, _| [u8::from(x < 4)].into()).save(sandbox.path("truth.png")).unwrap();
    write(&sandbox, "found.nii.gz", &Grid::plain([8, 8, 1]), |[x, ..]| u8::from(x < 4));
    assert_eq!(sandbox.run_json("eval found.nii.gz truth.png --json")["unit"], "px");
}

#[test]
fn a_cropped_true_mask_is_scored_on_the_grid_of_its_prediction() {
    let sandbox = Sandbox::new();
    let cropped =
        Grid::plain([2, 2, 2]).with_affine([[-4.0, 0.0, 0.0, 8.5], [0.0, 0.5, 0.0, -25.0], [0.0, 0.0, 0.75, 7.0]]);
    write(&sandbox, "truth.nii.gz", &cropped, |[x, ..]| u8::from(x == 0));
    // Those four voxels, and as many outside the crop.
    write(&sandbox, "found.nii.gz", &grid(), |[x, y, z]| u8::from(x == 1 && (10..14).contains(&y) && z < 2));
    let dice = sandbox.run_json("eval found.nii.gz truth.nii.gz --json")["mean"]["dice"].as_f64().unwrap();
    assert!((dice - 2.0 / 3.0).abs() < 1e-9, "{dice}");
}
